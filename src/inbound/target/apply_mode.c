/*
 * apply_mode.c
 *		The properties of each apply mode.
 */
#include "postgres.h"

#include "inbound/target/apply_mode.h"

#define MIRROR_PRIVILEGES (ACL_SELECT | ACL_INSERT | ACL_UPDATE | ACL_DELETE)

static const McdcApplyMode mirror_mode = {
	.id = MCDC_MODE_MIRROR,
	.required_privileges = MIRROR_PRIVILEGES,
};

static const McdcApplyMode mirror_ignore_deletes_mode = {
	.id = MCDC_MODE_MIRROR_IGNORE_DELETES,
	.required_privileges = MIRROR_PRIVILEGES,
	.ignores_deletes = true,
	.serializes_documents = true,
};

static const McdcApplyMode changelog_mode = {
	.id = MCDC_MODE_CHANGELOG,
	.required_privileges = ACL_INSERT,
	.append_only = true,
	.has_changelog_columns = true,
	.uses_images = true,
	.needs_point_in_time_snapshot = true,
	.serializes_documents = true,
};

static const McdcApplyMode changelog_ignore_deletes_mode = {
	.id = MCDC_MODE_CHANGELOG_IGNORE_DELETES,
	.required_privileges = ACL_INSERT,
	.append_only = true,
	.ignores_deletes = true,
	.has_changelog_columns = true,
	.uses_images = true,
	.needs_point_in_time_snapshot = true,
	.serializes_documents = true,
};

const McdcApplyMode *
mcdc_get_apply_mode(const McdcOptions *options)
{
	bool ignores_deletes = mcdc_get_option_bool(options, MCDC_OPT_IGNORE_DELETE);

	if (mcdc_option_equals(options, MCDC_OPT_MODE, "changelog"))
		return ignores_deletes ? &changelog_ignore_deletes_mode : &changelog_mode;
	return ignores_deletes ? &mirror_ignore_deletes_mode : &mirror_mode;
}
