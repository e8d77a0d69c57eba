/*
 * list_check.c
 *		Finds entries of list options that match no field or collection.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/closest_match.h"
#include "document/field_path.h"
#include "document/raw_bson.h"
#include "document/string_escape.h"
#include "schema/list_check.h"
#include "schema/list_option.h"
#include "schema/sample.h"

/* Limits the comparisons if a collection has unboundedly many field names. */
#define MAX_COMPARED_PATHS 100000

/* Characters that users mistake for separators, but that are valid in a name. */
#define WORD_SEPARATORS " \t|"

/* What the samples have shown about one entry of one option. */
typedef struct EntryResult
{
	McdcOption option;
	const char *text;
	bool matched;
	const char *similar_path; /* the first sampled field that it resembles, or NULL */
	const char *similar_namespace;
	bool wildcard_on_subdocument; /* "*" is at a subdocument in similar_path */
} EntryResult;

struct McdcFieldListCheck
{
	MemoryContext context;
	List *results; /* EntryResults */
};

/* An entry, prepared for comparison with the documents of one collection. */
typedef struct PreparedEntry
{
	EntryResult *result;
	List *paths;		 /* its McdcPath */
	List *variants;		 /* the path and each word of it, as Lists of components */
	List *wildcard_path; /* components, or NIL */
} PreparedEntry;

typedef struct SampleState
{
	McdcFieldListCheck *check;
	const McdcCollection *collection;
	List *entries;	 /* PreparedEntries */
	List *all_paths; /* the McdcPaths of all the entries */
	HTAB *compared_paths;
	MemoryContext document_context;
} SampleState;

bool
mcdc_is_field_list_option(McdcOption option)
{
	return option == MCDC_OPT_EXCLUDE_FIELDS || option == MCDC_OPT_HASH_FIELDS;
}

static EntryResult *
get_entry_result(McdcFieldListCheck *check, McdcOption option, const char *text)
{
	MemoryContext old_context;
	EntryResult *result;
	ListCell *cell;

	foreach(cell, check->results)
	{
		result = lfirst(cell);
		if (result->option == option && strcmp(result->text, text) == 0)
			return result;
	}
	old_context = MemoryContextSwitchTo(check->context);
	result = palloc(sizeof(EntryResult));
	*result = (EntryResult){.option = option, .text = pstrdup(text)};
	check->results = lappend(check->results, result);
	MemoryContextSwitchTo(old_context);
	return result;
}

McdcFieldListCheck *
mcdc_begin_field_list_check(const McdcOptions *options)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "field list check", ALLOCSET_SMALL_SIZES);
	McdcFieldListCheck *check = MemoryContextAllocZero(context, sizeof(*check));
	ListCell *cell;

	check->context = context;
	for (McdcOption option = 0; options && option < MCDC_NUM_OPTIONS; option++)
	{
		if (!mcdc_is_field_list_option(option))
			continue;
		foreach(cell,
				mcdc_normalize_field_list(mcdc_get_option_text(options, option), NULL))
			(void) get_entry_result(check, option,
									((McdcFieldListEntry *) lfirst(cell))->text);
	}
	return check;
}

/* Returns "text", followed by its words if it has several. */
static List *
list_variants(const char *text)
{
	List *words = mcdc_split_list(text, WORD_SEPARATORS, false);

	return lcons(pstrdup(text), list_length(words) > 1 ? words : NIL);
}

static PreparedEntry *
prepare_entry(McdcFieldListCheck *check, McdcOption option,
			  const McdcFieldListEntry *source)
{
	PreparedEntry *entry = palloc0(sizeof(PreparedEntry));
	ListCell *cell;

	entry->result = get_entry_result(check, option, source->text);
	entry->paths = mcdc_parse_excluded_paths(source->path);

	/* A hexadecimal escape is how a user confirms that the entry is correct. */
	if (strstr(source->path, "\\x") != NULL)
		return entry;
	foreach(cell, list_variants(source->path))
		entry->variants =
			lappend(entry->variants, mcdc_split_list(lfirst(cell), ".", false));
	if (source->wildcard_path != NULL)
		entry->wildcard_path = mcdc_split_list(source->wildcard_path, ".", false);
	return entry;
}

static bool
needs_more_documents(const PreparedEntry *entry)
{
	return !entry->result->matched ||
		   (entry->wildcard_path != NIL && !entry->result->wildcard_on_subdocument);
}

/* Compares the last components of "specified" and "path", as many as both have. */
static bool
has_similar_suffix(const List *specified, const List *path)
{
	int specified_index = list_length(specified);
	int path_index = list_length(path);

	while (specified_index > 0 && path_index > 0)
		if (!mcdc_is_similar_name(list_nth(specified, --specified_index),
								  list_nth(path, --path_index)))
			return false;
	return true;
}

/* Returns whether "name", the last component of a prefix, refers to "collection". */
static bool
is_namespace_qualifier(const char *name, const McdcCollection *collection)
{
	const char *last_dot = strrchr(collection->name, '.');

	return mcdc_is_similar_name(name, last_dot ? last_dot + 1 : collection->name) ||
		   mcdc_is_similar_name(name, collection->database);
}

static char *
concatenate_components(const List *components)
{
	StringInfoData text;
	ListCell *cell;

	initStringInfo(&text);
	foreach(cell, components)
		appendStringInfoString(&text, lfirst(cell));
	return text.data;
}

/*
 * Returns whether "specified" is a plausible mistake for "path": it has typing errors,
 * lacks the leading components, has the collection's name as a prefix, or is a column
 * name such as "maker_pin" for "maker.pin".
 */
static bool
resembles_path(const List *specified, const List *path,
			   const McdcCollection *collection)
{
	int prefix_length = list_length(specified) - list_length(path);

	if (specified == NIL)
		return false;
	if (has_similar_suffix(specified, path) &&
		(prefix_length <= 0 ||
		 is_namespace_qualifier(list_nth(specified, prefix_length - 1), collection)))
		return true;
	return mcdc_is_equivalent_name(concatenate_components(specified),
								   concatenate_components(path));
}

static bool
matches_wildcard_path(const List *wildcard_path, const List *path)
{
	ListCell *expected;
	ListCell *actual;

	if (list_length(wildcard_path) != list_length(path))
		return false;
	forboth(expected, wildcard_path, actual, path)
		if (strcmp(lfirst(expected), "*") != 0 &&
			strcmp(lfirst(expected), lfirst(actual)) != 0)
			return false;
	return true;
}

static void
record_similar_path(const SampleState *state, EntryResult *result, const List *path)
{
	McdcPath found = {list_length(path), palloc(list_length(path) * sizeof(char *))};
	ListCell *cell;

	foreach(cell, path)
		found.components[foreach_current_index(cell)] = lfirst(cell);
	result->similar_path =
		MemoryContextStrdup(state->check->context, mcdc_format_path(&found));
	result->similar_namespace = MemoryContextStrdup(
		state->check->context, psprintf("%s.%s", state->collection->database,
										mcdc_sanitize_name(state->collection->name)));
}

static void
compare_path(const SampleState *state, const PreparedEntry *entry, const List *path)
{
	EntryResult *result = entry->result;
	ListCell *cell;

	if (!result->wildcard_on_subdocument &&
		matches_wildcard_path(entry->wildcard_path, path))
	{
		result->wildcard_on_subdocument = true;
		record_similar_path(state, result, path);
	}
	foreach(cell, entry->variants)
		if (!result->matched && result->similar_path == NULL &&
			resembles_path(lfirst(cell), path, state->collection))
			record_similar_path(state, result, path);
}

/*
 * Compares the entries with each field in "doc" that has not been compared yet.
 * "parent" has the components of the path to "doc", without array indexes, and
 * "parent_hash" is their hash.
 */
static void
compare_fields(const SampleState *state, McdcDoc doc, bool is_array, List *parent,
			   uint64 parent_hash)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	check_stack_depth();
	while (mcdc_next_field(&iter, &field))
	{
		McdcDoc child = mcdc_value_get_document(&field.value);
		List *path = parent;
		uint64 hash = parent_hash;
		bool found = true;
		ListCell *cell;

		if (!is_array)
		{
			/* "_id" cannot be listed, so it must not be suggested. */
			if (parent == NIL && strcmp(field.name, "_id") == 0)
				continue;
			path = lappend(list_copy(parent), unconstify(char *, field.name));
			hash = hash_bytes_extended((const uint8 *) field.name, field.name_length,
									   parent_hash);
			if (hash_get_num_entries(state->compared_paths) < MAX_COMPARED_PATHS)
				(void) hash_search(state->compared_paths, &hash, HASH_ENTER, &found);
		}
		foreach(cell, found ? NIL : state->entries)
			compare_path(state, lfirst(cell), path);
		if (child != NULL)
			compare_fields(state, child, field.value.value_type == BSON_TYPE_ARRAY,
						   path, hash);
		if (path != parent)
			list_free(path);
		CHECK_FOR_INTERRUPTS();
	}
}

static void
check_document(McdcDoc doc, void *arg)
{
	SampleState *state = arg;
	MemoryContext old_context = MemoryContextSwitchTo(state->document_context);
	bool needs_comparison = false;
	ListCell *cell;

	foreach(cell, state->entries)
	{
		PreparedEntry *entry = lfirst(cell);

		if (!entry->result->matched)
			entry->result->matched =
				mcdc_doc_size(mcdc_doc_remove_paths(doc, entry->paths)) !=
				mcdc_doc_size(doc);
		needs_comparison |= needs_more_documents(entry);
		MemoryContextReset(state->document_context);
	}

	/* A similar field is harmless if another entry covers it. */
	if (needs_comparison)
		compare_fields(state, mcdc_doc_remove_paths(doc, state->all_paths), false, NIL,
					   0);
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(state->document_context);
}

static void
check_field_list(McdcFieldListCheck *check, McdcConnection *connection,
				 const McdcCollection *collection, const McdcSelector *selector,
				 const McdcOptions *options, McdcOption option)
{
	SampleState state = {.check = check, .collection = collection};
	HASHCTL control = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(uint64),
					   .hcxt = CurrentMemoryContext};
	ListCell *cell;

	foreach(cell,
			mcdc_normalize_field_list(mcdc_get_option_text(options, option), selector))
	{
		PreparedEntry *entry = prepare_entry(check, option, lfirst(cell));

		if (needs_more_documents(entry))
			state.entries = lappend(state.entries, entry);
	}
	if (state.entries == NIL)
		return;
	state.all_paths =
		mcdc_parse_excluded_paths(mcdc_get_field_list(options, option, selector));
	state.compared_paths = hash_create("compared field paths", 256, &control,
									   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	state.document_context = AllocSetContextCreate(
		CurrentMemoryContext, "field list document", ALLOCSET_DEFAULT_SIZES);
	mcdc_sample_documents(connection, collection, options, check_document, &state);
}

void
mcdc_check_field_lists(McdcFieldListCheck *check, McdcConnection *connection,
					   const McdcCollection *collection, const McdcSelector *selector,
					   const McdcOptions *options)
{
	McdcSelector own_selector = {{collection->database}, {collection->name}};
	MemoryContext context = AllocSetContextCreate(check->context, "field list sample",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);

	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		if (mcdc_is_field_list_option(option))
			check_field_list(check, connection, collection,
							 selector ? selector : &own_selector, options, option);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}

/* Returns "path" as an entry of a list. */
static char *
escape_commas(const char *path)
{
	StringInfoData out;

	initStringInfo(&out);
	for (const char *c = path; *c != '\0'; c++)
		appendStringInfo(&out, "%s%c", *c == ',' ? "\\" : "", *c);
	return out.data;
}

/*
 * Returns "text" with one character as a hexadecimal escape: the last ASCII letter,
 * which leaves any prefix intact, or else the first character.
 */
static char *
escape_one_character(const char *text)
{
	const char *escaped = text;
	const char *rest;
	StringInfoData out;

	for (const char *c = text + 1; *c != '\0'; c++)
		if (!IS_HIGHBIT_SET(*c) && isalpha((uint8) *c) && c[-1] != '\\')
			escaped = c;
	rest = escaped + pg_encoding_mblen_bounded(GetDatabaseEncoding(), escaped);
	initStringInfo(&out);
	appendBinaryStringInfo(&out, text, (int) (escaped - text));
	while (escaped < rest)
		appendStringInfo(&out, "\\x%02x", (uint8) *escaped++);
	appendStringInfoString(&out, rest);
	return out.data;
}

static void
report_field_entry(const EntryResult *result)
{
	const char *option = mcdc_get_option_name(result->option);

	if (result->wildcard_on_subdocument)
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("entry \"%s\" of option \"%s\" does not match field \"%s\"",
				   result->text, option, result->similar_path),
			errdetail(
				"\"*\" stands for the elements of an array, but collection \"%s\" has a subdocument there.",
				result->similar_namespace),
			errhint(
				"List the whole subdocument, or each of its fields by name. Write \\x2a for a field named \"*\"."));
	if (result->matched)
		return;
	if (result->similar_path != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("entry \"%s\" of option \"%s\" matches no sampled field",
				   result->text, option),
			errdetail("Collection \"%s\" has the similar field \"%s\".",
					  result->similar_namespace, result->similar_path),
			errhint(
				"Write \"%s\"; entries are case-sensitive full paths, separated by commas. If the entry is correct, write it as \"%s\".",
				escape_commas(result->similar_path),
				escape_one_character(result->text)));
	ereport(NOTICE,
			errmsg("entry \"%s\" of option \"%s\" matches no sampled field",
				   result->text, option),
			errdetail(
				"It applies to any document that has a field with exactly this path."));
}

void
mcdc_end_field_list_check(McdcFieldListCheck *check)
{
	ListCell *cell;

	foreach(cell, check->results)
		report_field_entry(lfirst(cell));
	MemoryContextDelete(check->context);
}

void
mcdc_check_selector_field_lists(McdcConnection *connection,
								const McdcSelector *selector,
								const McdcOptions *options)
{
	McdcFieldListCheck *check = mcdc_begin_field_list_check(options);
	ListCell *cell;

	foreach(cell, check->results ? mcdc_list_collections(connection, selector) : NIL)
		mcdc_check_field_lists(check, connection, lfirst(cell), selector, options);
	mcdc_end_field_list_check(check);
}

static bool
is_listed_collection(const char *value, const McdcCollection *collection)
{
	McdcOptions options = {.values[MCDC_OPT_EXCLUDE_COLLECTIONS] = value};

	return mcdc_collection_is_excluded(&options, collection->database,
									   collection->name);
}

static List *
list_unmatched_entries(List *entries, List *collections)
{
	List *unmatched = NIL;
	ListCell *entry;
	ListCell *cell;

	foreach(entry, entries)
	{
		bool matched = false;

		(void) mcdc_parse_collection(lfirst(entry));
		foreach(cell, collections)
			matched = matched || is_listed_collection(lfirst(entry), lfirst(cell));
		if (!matched)
			unmatched = lappend(unmatched, lfirst(entry));
	}
	return unmatched;
}

static bool
resembles_collection(const char *entry, const McdcCollection *collection)
{
	ListCell *cell;

	/* Parentheses are how a user confirms that the entry is correct. */
	if (entry[0] == '(')
		return false;
	if (mcdc_parse_collection(entry).is_pattern &&
		is_listed_collection(psprintf("(?i)%s", entry), collection))
		return true;

	/* Only in a regular expression does ".*" occur; any other "*" may be a glob. */
	foreach(cell, strstr(entry, ".*") ? NIL : list_variants(entry))
	{
		const char *dot = strchr(lfirst(cell), '.');

		if (mcdc_is_similar_name(lfirst(cell), collection->name) ||
			(dot != NULL && mcdc_is_similar_name(dot + 1, collection->name)))
			return true;
	}
	return false;
}

/* "included" has the McdcCollections that are selected and not excluded. */
static void
report_collection_entry(const char *entry, List *included)
{
	ListCell *cell;

	foreach(cell, included)
	{
		const McdcCollection *collection = lfirst(cell);
		const char *name = mcdc_sanitize_name(collection->name);

		if (resembles_collection(entry, collection))
			ereport(
				ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("entry \"%s\" of option \"%s\" matches no collection", entry,
					   "exclude_collections"),
				errdetail("Database \"%s\" has the similar collection \"%s\".",
						  collection->database, name),
				errhint(
					"Write \"%s\"; entries are case-sensitive names or regular expressions, separated by commas. If the entry is correct, write it as \"(%s)\".",
					escape_commas(mcdc_escape_name(name)), entry));
	}
	ereport(NOTICE,
			errmsg("entry \"%s\" of option \"%s\" matches no collection", entry,
				   "exclude_collections"),
			errdetail("It applies to matching collections that are created later."));
}

const char *
mcdc_resolve_excluded_collections(McdcConnection *connection, List *selectors,
								  const McdcOptions *options)
{
	const char *value = mcdc_get_option_text(options, MCDC_OPT_EXCLUDE_COLLECTIONS);
	List *existing = NIL;
	List *included = NIL;
	List *entries;
	ListCell *selector;
	ListCell *cell;

	if (value == NULL)
		return NULL;
	foreach(selector, selectors)
		existing = list_concat(
			existing, mcdc_list_collections(
						  connection,
						  &(McdcSelector){((McdcSelector *) lfirst(selector))->database,
										  {".*", true}}));

	/* If the literal entries all match, their brackets are character classes. */
	if (list_unmatched_entries(
			mcdc_get_option_list(options, MCDC_OPT_EXCLUDE_COLLECTIONS), existing) ==
		NIL)
		return value;
	entries = mcdc_normalize_collection_list(value);
	value = mcdc_append_list_entries(MCDC_OPT_EXCLUDE_COLLECTIONS, value, entries);

	foreach(selector, selectors)
		foreach(cell, existing)
		{
			McdcCollection *collection = lfirst(cell);

			if (mcdc_selector_matches(lfirst(selector), collection->database,
									  collection->name) &&
				!is_listed_collection(value, collection))
				included = lappend(included, collection);
		}
	foreach(cell, list_unmatched_entries(entries, existing))
		report_collection_entry(lfirst(cell), included);
	return value;
}
