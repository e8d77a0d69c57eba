/*
 * hash_key_change.h
 *		Resyncs the tables that have hashed fields when their key changes.
 */
#ifndef MCDC_HASH_KEY_CHANGE_H
#define MCDC_HASH_KEY_CHANGE_H

#include "nodes/nodes.h"

/*
 * If "statement" has created, altered or dropped a user mapping, restarts the syncs
 * whose hash_key may have changed, and returns true.  Otherwise returns false.
 */
extern bool mcdc_handle_user_mapping_change(const Node *statement);

#endif /* MCDC_HASH_KEY_CHANGE_H */
