/*
 * resume_position.c
 *		Parses resume tokens from Extended JSON.
 */
#include "postgres.h"

#include "utils/formatting.h"

#include "convert/json/json.h"
#include "inbound/stream/resume_position.h"

McdcDoc
mcdc_parse_resume_token(const char *text)
{
	const char *start = text + strspn(text, " \t\n");
	McdcDoc parsed = *start == '{' ? mcdc_json_to_doc(start, "resume_token") : NULL;
	const char *data = parsed ? mcdc_doc_get_string(parsed, "_data") : start;
	char *hex_digits = data ? asc_toupper(data, strcspn(data, " \t\n")) : "";
	bson_t *token = MCDC_BSON("_data", BCON_UTF8(hex_digits));
	bson_iter_t type_bits;

	if (mcdc_doc_find(parsed, "_typeBits", &type_bits))
		bson_append_iter(token, NULL, 0, &type_bits);
	if (mcdc_get_token_time(bson_get_data(token)) == 0 ||
		hex_digits[strspn(hex_digits, "0123456789ABCDEF")] != '\0')
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("invalid resume token \"%s\"", text),
				errhint("Pass the resume_token of a row that changes() returned."));
	return bson_get_data(token);
}

McdcResumePosition
mcdc_get_checkpoint_position(const McdcInboundCheckpointRow *checkpoint)
{
	const char *token = checkpoint->resume_token;

	return (McdcResumePosition){token ? mcdc_parse_resume_token(token) : NULL,
								checkpoint->resume_time};
}
