/*
 * resume_position.h
 *		Parses the change stream positions that users and checkpoints supply.
 */
#ifndef MCDC_RESUME_POSITION_H
#define MCDC_RESUME_POSITION_H

#include "client/stream/change_stream.h"
#include "sync/catalog/checkpoints.h"

/*
 * Returns the resume token in "text", which is either the whole token as JSON or the
 * hexadecimal value of its field "_data".  Raises an error if it is invalid.
 */
extern McdcDoc mcdc_parse_resume_token(const char *text);

/* Returns the resume position that "checkpoint" holds. */
extern McdcResumePosition mcdc_get_checkpoint_position(
	const McdcInboundCheckpointRow *checkpoint);

#endif /* MCDC_RESUME_POSITION_H */
