/*
 * resume_token.h
 *		Builds and classifies resume tokens.
 */
#ifndef MCDC_RESUME_TOKEN_H
#define MCDC_RESUME_TOKEN_H

#include "document/document.h"

#define MCDC_TIME_TOKEN_SIZE 47

/*
 * Returns a token, stored in "buffer", that resumes a stream with the first event at or
 * after "time".
 */
extern McdcDoc mcdc_make_time_token(McdcClusterTime time,
									uint8 buffer[static MCDC_TIME_TOKEN_SIZE]);

/* Returns whether the valid "token" is that of an "invalidate" event. */
extern bool mcdc_is_invalidate_token(McdcDoc token);

#endif /* MCDC_RESUME_TOKEN_H */
