/*
 * update_effects.h
 *		Decides whether a batch of updates explains the current state of a document.
 */
#ifndef MCDC_UPDATE_EFFECTS_H
#define MCDC_UPDATE_EFFECTS_H

#include "client/write/undo_log.h"

typedef struct McdcUpdateEffects McdcUpdateEffects;

/*
 * Returns the effects of the first "applied_count" updates of "record", in the current
 * memory context.
 */
extern McdcUpdateEffects *mcdc_collect_update_effects(const McdcUndoRecord *record,
													  int applied_count);

/*
 * If the updates of "effects" account for every difference between "before" and
 * "current", returns the index of the last update of that document.  Otherwise another
 * client has changed it, and the result is -1.  "before" is NULL if it did not exist.
 */
extern int mcdc_find_explaining_update(const McdcUpdateEffects *effects, McdcDoc before,
									   McdcDoc current);

#endif /* MCDC_UPDATE_EFFECTS_H */
