/*
 * widening_check.h
 *		Finds the changes that cannot be written before a widening has ended.
 *
 * Usually a number that needs a wider type waits in the extra column.  That is not
 * possible for _id, for a column whose constraints may reject NULL, or for a decimal
 * such as 1.50 that would be stored as 1.5 in a row that is never read again.
 */
#ifndef MCDC_WIDENING_CHECK_H
#define MCDC_WIDENING_CHECK_H

#include "convert/decode/patch_row.h"
#include "inbound/apply/change.h"
#include "inbound/ddl/value_converter.h"
#include "inbound/target/column_mapping.h"

/* Valid for one batch of changes, until the target is altered.  Fields are private. */
typedef struct McdcWideningCheck
{
	McdcTarget *target;
	const McdcColumnMapping *mapping;
	bool can_widen_key;
	const McdcValueConverter *key_converter; /* if _id is changing from text */
	List *columns;
} McdcWideningCheck;

/* Returns a check for a batch of changes of "target", which the caller has locked. */
extern McdcWideningCheck mcdc_begin_widening_check(McdcTarget *target);

/* Returns true if a value other than _id can make a change wait under "check". */
static inline bool
mcdc_widening_check_has_columns(const McdcWideningCheck *check)
{
	return check->columns != NIL;
}

/* Returns true if "change" must wait for a widening of the target of "check". */
extern bool mcdc_change_needs_widening(const McdcWideningCheck *check,
									   const McdcChange *change);

/*
 * Returns true if the partial update "change", whose result is "patched", must be
 * refetched so that "check" can test its document.  May be called in an open writer.
 */
extern bool mcdc_patch_may_need_widening(const McdcWideningCheck *check,
										 const McdcChange *change,
										 const McdcPatchedRow *patched);

/*
 * Starts the widenings of "target" that the McdcChanges "changes" need.  Returns NIL if
 * there are none.  Otherwise returns an integer for each change: the ID of the widening
 * that it must wait for, or 0.
 */
extern List *mcdc_start_required_widenings(McdcTarget *target, List *changes);

#endif /* MCDC_WIDENING_CHECK_H */
