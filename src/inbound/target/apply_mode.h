/*
 * apply_mode.h
 *		The ways in which the changes of a collection become rows of a target.
 *
 * A mode is described by the properties below.  A layer whose algorithm differs between
 * modes keeps a static table of callbacks, indexed by McdcApplyModeId, next to the
 * functions that it lists.  That way no lower layer refers to a higher one.
 *
 * Whether a target takes a snapshot and whether it reads the change stream are
 * independent of its mode; see McdcTargetConfig.
 */
#ifndef MCDC_APPLY_MODE_H
#define MCDC_APPLY_MODE_H

#include "nodes/parsenodes.h"

#include "base/options.h"

typedef enum McdcApplyModeId
{
	MCDC_MODE_MIRROR, /* one row for each document */
	MCDC_MODE_MIRROR_IGNORE_DELETES,
	MCDC_MODE_CHANGELOG, /* one row for each change */
	MCDC_MODE_CHANGELOG_IGNORE_DELETES
} McdcApplyModeId;

#define MCDC_APPLY_MODE_COUNT (MCDC_MODE_CHANGELOG_IGNORE_DELETES + 1)

typedef struct McdcApplyMode
{
	McdcApplyModeId id;

	/* The privileges on the target that its owner needs. */
	AclMode required_privileges;

	/*
	 * Rows are only inserted, and each is a version of its document.  The key is
	 * therefore not unique, needs no index, and a change never supersedes another.
	 */
	bool append_only;

	/* A delete removes no row.  A mirror sets its row_kind column, if any, to "-D". */
	bool ignores_deletes;

	/* The table has the columns _seq, _op_ts and _row_kind. */
	bool has_changelog_columns;

	/*
	 * Rows come from the pre- and post-images of change events, which the filter is
	 * applied to in an aggregation.  Otherwise a document can be refetched.
	 */
	bool uses_images;

	/* A snapshot that the change stream follows is read at one cluster time. */
	bool needs_point_in_time_snapshot;

	/* A serialized change keeps its document, because a refetch cannot replace it. */
	bool serializes_documents;
} McdcApplyMode;

/* Returns the mode that "options", the resolved options of a target, select. */
extern const McdcApplyMode *mcdc_get_apply_mode(const McdcOptions *options);

#endif /* MCDC_APPLY_MODE_H */
