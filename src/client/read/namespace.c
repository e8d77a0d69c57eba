/*
 * namespace.c
 *		Matches and lists databases and collections.
 *
 * Patterns are always matched here, with PostgreSQL's regular expressions, so that
 * scans, snapshots and the change stream cannot disagree about a name.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "common/hashfn.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "regex/regex.h"
#include "utils/builtins.h"

#include "base/closest_match.h"
#include "client/read/cursor.h"
#include "client/read/namespace.h"

#define PATTERN_CHARACTERS "*+?|()[]{}^"
#define IGNORE_CASE "(?i)"

/* MongoDB's own limit. */
#define MAX_NAME_LENGTH 255
#define MAX_PATTERN_LENGTH 65536

static bool
search_regex(const char *regex, const char *candidate)
{
	text *pattern = cstring_to_text(regex);
	bool matches = RE_compile_and_execute(pattern, unconstify(char *, candidate),
										  (int) strlen(candidate), REG_ADVANCED,
										  C_COLLATION_OID, 0, NULL);

	pfree(pattern);
	return matches;
}

bool
mcdc_name_matches(McdcNameFilter name, const char *candidate)
{
	int flags_length;
	char *anchored;
	bool matches;

	if (!name.is_pattern)
		return strcmp(name.text, candidate) == 0;
	if (!pg_verifymbstr(candidate, (int) strlen(candidate), true))
		return false;

	/* The regular expression must start with the flag, so the anchor follows it. */
	flags_length = strncmp(name.text, IGNORE_CASE, strlen(IGNORE_CASE)) == 0 ?
					   (int) strlen(IGNORE_CASE) :
					   0;
	anchored =
		psprintf("%.*s^(?:%s)$", flags_length, name.text, name.text + flags_length);
	matches = search_regex(anchored, candidate);
	pfree(anchored);
	return matches;
}

static void
pattern_error_callback(void *pattern)
{
	errcontext(
		"pattern \"%s\" (for any name write \".*\"; for a literal %s put a backslash before it)",
		(char *) pattern, PATTERN_CHARACTERS);
}

static McdcNameFilter
parse_name(const char *kind, const char *input, const char *forbidden_characters)
{
	char *literal = palloc(strlen(input) + 1);
	char *end = literal;

	for (const char *c = input; *c; c++)
	{
		if (*c == '\\' && c[1] != '\0' && strchr(PATTERN_CHARACTERS ".,-\\", c[1]))
			c++;
		else if (strchr(PATTERN_CHARACTERS, *c) && strlen(input) <= MAX_PATTERN_LENGTH)
		{
			McdcNameFilter pattern = {.text = input, .is_pattern = true};
			ErrorContextCallback context = {.previous = error_context_stack,
											.callback = pattern_error_callback,
											.arg = unconstify(char *, input)};

			error_context_stack = &context;
			/*
			 * Also compile it without anchors, whose parentheses would balance "a)|(b".
			 */
			(void) search_regex(input, "");
			(void) mcdc_name_matches(pattern, "");
			error_context_stack = context.previous;
			return pattern;
		}
		*end++ = *c;
	}
	*end = '\0';

	if (end == literal || end - literal > MAX_NAME_LENGTH ||
		strpbrk(literal, forbidden_characters))
		ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
				errmsg("invalid MongoDB %s name \"%s\"", kind,
					   pnstrdup(input, pg_mbcliplen(input, (int) strlen(input),
													MAX_NAME_LENGTH))),
				errhint("A name has 1 to %d bytes%s.", MAX_NAME_LENGTH,
						*forbidden_characters ?
							psprintf(" and none of '%s'", forbidden_characters) :
							""));
	return (McdcNameFilter){.text = literal};
}

McdcNameFilter
mcdc_parse_database(const char *input)
{
	return parse_name("database", input, "/\\. \"$");
}

McdcNameFilter
mcdc_parse_collection(const char *input)
{
	return parse_name("collection", input, "");
}

/*
 * Returns the part of "input" after "database" and a dot, or NULL without that prefix.
 */
static const char *
skip_database_prefix(const char *input, const char *database)
{
	size_t length = strlen(database);

	return strncmp(input, database, length) == 0 && input[length] == '.' ?
			   input + length + 1 :
			   NULL;
}

McdcSelector
mcdc_parse_selector(const char *database, const char *collection)
{
	McdcSelector selector = {.database = mcdc_parse_database(database),
							 .collection = mcdc_parse_collection(collection)};
	const char *rest = skip_database_prefix(collection, database);

	if (rest != NULL && strcmp(rest, "*") == 0)
		ereport(
			ERROR, errcode(ERRCODE_AMBIGUOUS_PARAMETER),
			errmsg("collection pattern \"%s\" is ambiguous", collection),
			errhint(
				"Write \".*\" for every collection, or \"(%s).*\" for those whose names begin with the database's.",
				database));
	if (rest != NULL && !selector.collection.is_pattern)
		selector.collection = mcdc_parse_collection(rest);
	return selector;
}

char *
mcdc_escape_name(const char *name)
{
	StringInfoData escaped;

	initStringInfo(&escaped);
	for (const char *c = name; *c; c++)
	{
		/*
		 * Escaping the dot also prevents "db.x" from being read as "x" in database
		 * "db".
		 */
		if (strchr(PATTERN_CHARACTERS ".\\", *c))
			appendStringInfoChar(&escaped, '\\');
		appendStringInfoChar(&escaped, *c);
	}
	return escaped.data;
}

bool
mcdc_is_internal_database(const char *database)
{
	return strcmp(database, "admin") == 0 || strcmp(database, "local") == 0 ||
		   strcmp(database, "config") == 0;
}

bool
mcdc_is_internal_collection(const char *collection)
{
	static const McdcNameFilter internal = {
		"system\\..*|_mongo_cdc_.*|tmp\\.(agg_out|mr|mrs)\\..*|tmp.{5}\\.(renameCollection|rename|convertToCapped).*",
		true};

	return mcdc_name_matches(internal, collection);
}

/*
 * Returns whether any alternative of "pattern" starts with "database" and a dot, as in
 * "shop.orders|crm.people" or "^(shop.orders)$".
 */
static bool
has_database_prefix(const char *pattern, const char *database)
{
	static const char *const alternative_starts[] = {"|", "(", "(?:", "^", IGNORE_CASE};
	const char *alternatives = psprintf("|%s", pattern);

	for (int i = 0; i < lengthof(alternative_starts); i++)
		if (strstr(alternatives, psprintf("%s%s.", alternative_starts[i], database)) ||
			strstr(alternatives, psprintf("%s%s\\.", alternative_starts[i], database)))
			return true;
	return false;
}

/* Also matches "database.collection", but only if the pattern has a database prefix. */
static bool
collection_matches(const McdcSelector *selector, const char *database,
				   const char *collection)
{
	McdcNameFilter name = selector->collection;

	return mcdc_name_matches(name, collection) ||
		   (mcdc_selector_is_pattern(selector) &&
			(has_database_prefix(name.text, database) ||
			 has_database_prefix(name.text, selector->database.text)) &&
			mcdc_name_matches(name, psprintf("%s.%s", database, collection)));
}

bool
mcdc_selector_matches(const McdcSelector *selector, const char *database,
					  const char *collection)
{
	if (mcdc_selector_is_pattern(selector) && (mcdc_is_internal_database(database) ||
											   mcdc_is_internal_collection(collection)))
		return false;
	return mcdc_name_matches(selector->database, database) &&
		   collection_matches(selector, database, collection);
}

bool
mcdc_collection_is_excluded(const McdcOptions *options, const char *database,
							const char *collection)
{
	ListCell *cell;

	foreach(cell, mcdc_get_option_list(options, MCDC_OPT_EXCLUDE_COLLECTIONS))
	{
		McdcSelector excluded =
			mcdc_parse_selector(mcdc_escape_name(database), lfirst(cell));

		if (collection_matches(&excluded, database, collection))
			return true;
	}
	return false;
}

static List *
list_databases(McdcConnection *connection, McdcNameFilter name, bool stale_ok)
{
	List *databases = NIL;
	McdcDoc reply;
	bson_iter_t iter;

	if (!name.is_pattern)
		return list_make1(pstrdup(name.text));
	reply = (stale_ok ? mcdc_run_command : mcdc_run_command_on_primary)(
		connection, "admin",
		MCDC_BSON("listDatabases", BCON_INT32(1), "nameOnly", BCON_BOOL(true)), NULL);
	if (mcdc_doc_get_document(reply, "databases") == NULL)
		return NIL;
	mcdc_doc_iter_init(mcdc_doc_get_document(reply, "databases"), &iter);
	while (bson_iter_next(&iter))
	{
		const char *database =
			mcdc_doc_get_string(mcdc_iter_get_document(&iter), "name");

		if (database && !mcdc_is_internal_database(database) &&
			mcdc_name_matches(name, database))
			databases = lappend(databases, pstrdup(database));
	}
	return databases;
}

static McdcCursor *
open_list_collections_cursor(McdcConnection *connection, const char *database,
							 McdcNameFilter name, bool stale_ok)
{
	McdcRunCursorFn run_cursor = stale_ok ? mcdc_cursor_run_stale_ok : mcdc_cursor_run;
	bson_t *command = MCDC_BSON("listCollections", BCON_INT32(1));
	McdcCursor *cursor;
	McdcRemoteError *error;

	if (!name.is_pattern)
		BCON_APPEND(command, "filter", "{", "name", BCON_UTF8(name.text), "}");
	cursor = run_cursor(connection, database, command);
	error = mcdc_cursor_wait_for_first_reply(cursor);
	if (error == NULL)
		return cursor;
	if (error->code != MCDC_UNAUTHORIZED)
		mcdc_raise_remote_error(error, NameStr(connection->server_name));

	/* A user with privileges on single collections may list only their names. */
	mcdc_cursor_close(cursor);
	BCON_APPEND(command, "nameOnly", BCON_BOOL(true), "authorizedCollections",
				BCON_BOOL(true));
	return run_cursor(connection, database, command);
}

static int
compare_collections(const ListCell *left, const ListCell *right)
{
	const McdcCollection *a = lfirst(left);
	const McdcCollection *b = lfirst(right);
	int order = strcmp(a->database, b->database);

	return order != 0 ? order : strcmp(a->name, b->name);
}

static List *
list_collections(McdcConnection *connection, const McdcSelector *selector,
				 bool stale_ok)
{
	List *collections = NIL;
	ListCell *cell;

	foreach(cell, list_databases(connection, selector->database, stale_ok))
	{
		const char *database = lfirst(cell);
		McdcCursor *cursor = open_list_collections_cursor(
			connection, database, selector->collection, stale_ok);
		McdcDoc info;

		while ((info = mcdc_cursor_next(cursor)) != NULL)
		{
			const char *name = mcdc_doc_get_string(info, "name");
			McdcCollection *collection;

			if (name == NULL || mcdc_doc_get_string(info, "type") == NULL ||
				!mcdc_selector_matches(selector, database, name))
				continue;
			collection = palloc(sizeof(McdcCollection));
			collection->database = database;
			collection->info = mcdc_doc_copy(info);
			collection->name = mcdc_doc_get_string(collection->info, "name");
			collection->type = mcdc_doc_get_string(collection->info, "type");
			collections = lappend(collections, collection);
		}
		mcdc_cursor_close(cursor);
	}
	list_sort(collections, compare_collections);
	return collections;
}

List *
mcdc_list_collections(McdcConnection *connection, const McdcSelector *selector)
{
	return list_collections(connection, selector, false);
}

List *
mcdc_list_collections_stale_ok(McdcConnection *connection, const McdcSelector *selector)
{
	return list_collections(connection, selector, true);
}

McdcCollection *
mcdc_find_collection(McdcConnection *connection, const char *database, const char *name)
{
	List *collections = mcdc_list_collections(
		connection, &(McdcSelector){.database = {database}, .collection = {name}});

	return collections ? linitial(collections) : NULL;
}

uint64
mcdc_hash_collection_uuid(const McdcCollection *collection)
{
	bson_iter_t iter;
	const bson_value_t *uuid;

	if (collection == NULL || !mcdc_doc_find(collection->info, "info.uuid", &iter) ||
		!BSON_ITER_HOLDS_BINARY(&iter))
		return MCDC_UUID_UNKNOWN;
	uuid = bson_iter_value(&iter);
	return hash_bytes_extended(uuid->value.v_binary.data,
							   (int) uuid->value.v_binary.data_len, 0);
}

bool
mcdc_collection_was_dropped(const McdcCollection *current, uint64 uuid_hash)
{
	uint64 current_hash = mcdc_hash_collection_uuid(current);

	return uuid_hash > MCDC_UUID_UNKNOWN &&
		   (current == NULL ||
			(current_hash != MCDC_UUID_UNKNOWN && current_hash != uuid_hash));
}

const char *
mcdc_find_closest_database(McdcConnection *connection, const char *name)
{
	return mcdc_find_closest_match(
		name, list_databases(connection, (McdcNameFilter){".*", true}, true));
}

void
mcdc_report_missing_collection(int level, McdcConnection *connection,
							   const char *database, const char *name)
{
	McdcSelector all_collections = {.database = {database}, .collection = {".*", true}};
	List *names = NIL;
	ListCell *cell;

	foreach(cell, mcdc_list_collections_stale_ok(connection, &all_collections))
		names =
			lappend(names, unconstify(char *, ((McdcCollection *) lfirst(cell))->name));
	ereport(
		level, errcode(ERRCODE_UNDEFINED_TABLE),
		errmsg("collection \"%s.%s\" does not exist on MongoDB server \"%s\"", database,
			   name, NameStr(connection->server_name)),
		strchr(name, ',') ?
			errhint("To name several collections, separate them with \"|\".") :
		names ?
			errhint("The nearest name is \"%s\". Names are case-sensitive.",
					mcdc_find_closest_match(name, names)) :
			errhint(
				"Database \"%s\" has no collections. Check its name with mongo_cdc.collections().",
				database));
}
