/*
 * resume_token.c
 *		Builds and classifies resume tokens.
 *
 * The hexadecimal string "_data" of a token encodes the cluster time, the format's
 * version, the token's type, the event's index in its transaction, whether the event is
 * an "invalidate", and then the event's collection and key.
 */
#include "postgres.h"

#include "client/stream/change_event.h"
#include "client/stream/resume_token.h"

/* Offsets in "_data". */
#define TIME_OFFSET 2
#define VERSION_OFFSET 18
#define TYPE_OFFSET 22

/* The type "event", the index 0 and the flag "invalidate". */
#define INVALIDATE_FIELDS "2C0100296F"

/*
 * A token of the type "high-water mark" for the time 0.  It has version 1, which every
 * server accepts, and which sorts before the events of that time in any version.
 */
static const uint8 time_token_template[] = "\x2F\0\0\0"
										   "\x02_data\0"
										   "\x1F\0\0\0"
										   "8200000000000000002B0229296E04\0";

static_assert(sizeof(time_token_template) == MCDC_TIME_TOKEN_SIZE);

McdcDoc
mcdc_make_time_token(McdcClusterTime time, uint8 buffer[static MCDC_TIME_TOKEN_SIZE])
{
	char *data;

	memcpy(buffer, time_token_template, MCDC_TIME_TOKEN_SIZE);
	data = unconstify(char *, mcdc_get_token_data(buffer));
	for (int i = VERSION_OFFSET - 1; i >= TIME_OFFSET; i--, time >>= 4)
		data[i] = "0123456789ABCDEF"[time & 0xF];
	return buffer;
}

bool
mcdc_is_invalidate_token(McdcDoc token)
{
	const char *data = mcdc_get_token_data(token);

	return strlen(data) > TYPE_OFFSET && strncmp(data + TYPE_OFFSET, INVALIDATE_FIELDS,
												 strlen(INVALIDATE_FIELDS)) == 0;
}
