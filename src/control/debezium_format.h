/*
 * debezium_format.h
 *		Change events in the format of Debezium's MongoDB connector.
 */
#ifndef MCDC_DEBEZIUM_FORMAT_H
#define MCDC_DEBEZIUM_FORMAT_H

#include "client/stream/change_event.h"

/*
 * Returns the value of Debezium's record for "event", which must be a write, with the
 * record's key in the field "key".  "source_name" corresponds to its topic.prefix.
 */
extern McdcDoc mcdc_format_debezium_event(const McdcEvent *event,
										  const char *source_name);

#endif /* MCDC_DEBEZIUM_FORMAT_H */
