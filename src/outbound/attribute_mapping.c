/*
 * attribute_mapping.c
 *		Maps the columns and the key of a local table to those of a foreign table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/relation.h"
#include "catalog/catalog.h"
#include "catalog/pg_collation_d.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "convert/decode/document_id.h"
#include "outbound/attribute_mapping.h"
#include "outbound/code_owners.h"
#include "schema/transform_options.h"
#include "sync/spi/spi_util.h"

/* Raises an error unless logical decoding sees the changes of "relation". */
static void
check_source_relation(Relation relation)
{
	char relkind = relation->rd_rel->relkind;
	const char *name = mcdc_get_qualified_name(RelationGetRelid(relation));

	if ((relkind != RELKIND_RELATION && relkind != RELKIND_PARTITIONED_TABLE) ||
		IsCatalogRelation(relation))
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("cannot sync relation %s to MongoDB", name),
			errdetail(
				"Logical decoding supports only ordinary and partitioned user tables."),
			errhint("Sync its underlying tables, or copy it with INSERT ... SELECT."));
	if (!RelationIsPermanent(relation))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot sync unlogged or temporary table %s to MongoDB", name),
				errhint("Use a permanent table: ALTER TABLE %s SET LOGGED", name));
}

static void
report_permission_denied(Oid relid, const char *privileges)
{
	ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for table %s", mcdc_get_qualified_name(relid)),
			errhint("GRANT %s ON %s TO %s", privileges, mcdc_get_qualified_name(relid),
					quote_identifier(GetUserNameFromId(GetUserId(), false))));
}

void
mcdc_check_mapping_privileges(const McdcAttributeMapping *mapping)
{
	Oid source = mapping->source_relid;
	Oid target = mapping->target->relid;
	AclMode write_privileges = ACL_INSERT | ACL_UPDATE | ACL_DELETE;
	ListCell *cell;

	foreach(cell, mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);

		if (pg_class_aclcheck(source, GetUserId(), ACL_SELECT) != ACLCHECK_OK &&
			pg_attribute_aclcheck(source, get_attnum(source, column->target->name),
								  GetUserId(), ACL_SELECT) != ACLCHECK_OK)
			report_permission_denied(source, "SELECT");
	}
	if (check_enable_rls(source, InvalidOid, true) == RLS_ENABLED)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("row-level security is enabled on table %s for role \"%s\"",
				   mcdc_get_qualified_name(source),
				   GetUserNameFromId(GetUserId(), false)),
			errhint(
				"Create the sync as the table's owner, or as a role with BYPASSRLS."));
	if (pg_class_aclmask(target, GetUserId(), write_privileges, ACLMASK_ALL) !=
		write_privileges)
		report_permission_denied(target, "INSERT, UPDATE, DELETE");
}

static void
check_target_table(const McdcForeignTable *table)
{
	mcdc_require_writable(table);
	if (table->filter != NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot sync to foreign table %s because it has a filter",
					   mcdc_get_qualified_name(table->relid)),
				errhint("Sync to a foreign table without the option \"filter\"."));
}

/*
 * Returns an expression that casts a CaseTestExpr of "source_type" to "target_type": a
 * plain CaseTestExpr if no cast is needed, or NULL if none exists.
 */
static Node *
find_cast(Oid source_type, Oid target_type, int32 typmod,
		  CoercionContext coercion_context)
{
	CaseTestExpr *value = makeNode(CaseTestExpr);

	value->typeId = source_type;
	value->typeMod = -1;
	value->collation = get_typcollation(source_type);
	return coerce_to_target_type(NULL, (Node *) value, source_type, target_type, typmod,
								 coercion_context, COERCE_IMPLICIT_CAST, -1);
}

static ExprState *
compile_cast(const McdcMappedAttribute *column, Node *cast)
{
	mcdc_check_cast_owners(column->target->name, cast);
	assign_expr_collations(NULL, cast);
	return ExecInitExpr(expression_planner((Expr *) cast), NULL);
}

static bool
cast_may_be_lossy(const McdcMappedAttribute *column)
{
	int32 typmod = column->target->typmod;
	Oid type = getBaseTypeAndTypmod(column->target->type, &typmod);

	if (type == column->source_type)
		return typmod >= 0 && typmod != column->source_typmod;
	return typmod >= 0 || !mcdc_id_type_is_text(type);
}

/*
 * Sets the cast of "column", and the inverse cast if it could lose information.  A key
 * needs an implicit cast, unless its target is text.
 */
static void
prepare_casts(McdcMappedAttribute *column)
{
	const McdcColumn *target = column->target;
	Node *cast = find_cast(column->source_type, target->type, target->typmod,
						   column->is_key && !mcdc_id_type_is_text(target->type) ?
							   COERCION_IMPLICIT :
							   COERCION_ASSIGNMENT);

	if (cast == NULL)
		ereport(
			ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
			errmsg("column \"%s\" is of type %s in the source, but %s in the target",
				   target->name, format_type_be(column->source_type),
				   format_type_be(target->type)),
			column->is_key ?
				errdetail("A lossy cast could map two keys to the same document.") :
				0,
			errhint("Give the foreign table's column the source's type, or text."));
	if (IsA(cast, CaseTestExpr))
		return;
	column->cast = compile_cast(column, cast);
	if (!column->is_key && !cast_may_be_lossy(column))
		return;

	cast = find_cast(target->type, column->source_type, -1, COERCION_EXPLICIT);
	column->equality_function =
		&lookup_type_cache(column->source_type, TYPECACHE_EQ_OPR_FINFO)->eq_opr_finfo;
	if (cast != NULL && OidIsValid(column->equality_function->fn_oid))
		column->inverse_cast = compile_cast(column, cast);
}

/* Builds mapping->attributes by matching column names, and allocates mapping->row. */
static void
check_target_column(const McdcForeignTable *table, const McdcColumn *column)
{
	const char *reason = mcdc_get_column_read_only_reason(
		column, mcdc_get_hashed_paths(table->options, &table->selector));

	if (reason != NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot sync to read-only column \"%s\" of foreign table %s",
					   column->name, mcdc_get_qualified_name(table->relid)),
				errdetail_internal("%s", reason),
				errhint("Sync to a foreign table without that option."));
}

static void
map_columns(McdcAttributeMapping *mapping)
{
	const McdcForeignTable *table = mapping->target;
	int natts = table->ncolumns > 0 ? table->columns[table->ncolumns - 1].attnum : 0;

	mapping->write_modes = memset(palloc(natts), MCDC_COLUMN_SKIPPED, natts);
	mapping->row = (McdcTuple){.data.values = palloc0(sizeof(Datum) * natts),
							   .data.nulls = memset(palloc(natts), true, natts),
							   .write_modes = mapping->write_modes};
	for (int i = 0; i < table->ncolumns; i++)
	{
		const McdcColumn *target = &table->columns[i];
		AttrNumber attnum = get_attnum(mapping->source_relid, target->name);
		bool is_document_or_extra = target->metadata == MCDC_META_DOCUMENT ||
									target->metadata == MCDC_META_EXTRA;
		McdcMappedAttribute *column;
		Oid input_function_id;

		if (attnum <= 0 ||
			(target->metadata != MCDC_META_NONE && !is_document_or_extra))
			continue;
		check_target_column(table, target);
		column = palloc0(sizeof(McdcMappedAttribute));
		column->target = target;
		get_atttypetypmodcoll(mapping->source_relid, attnum, &column->source_type,
							  &column->source_typmod, &(Oid){InvalidOid});
		column->source_type =
			getBaseTypeAndTypmod(column->source_type, &column->source_typmod);
		mcdc_check_input_owners(target->name, column->source_type);
		getTypeInputInfo(column->source_type, &input_function_id,
						 &column->input_io_param);
		fmgr_info(input_function_id, &column->input_function);
		mapping->attributes = lappend(mapping->attributes, column);
		mapping->maps_whole_document |=
			target->metadata == MCDC_META_DOCUMENT ||
			(is_document_or_extra && !mapping->uses_partial_updates);
	}
	mapping->row.replaces_document =
		mapping->maps_whole_document && !mapping->uses_partial_updates;
}

/*
 * Returns the key column names of index "index_id" as String nodes, or NIL unless it is
 * unique, immediate, valid, and has no predicate or expression.
 */
static List *
get_unique_index_columns(Oid index_id)
{
	Relation index = index_open(index_id, AccessShareLock);
	Form_pg_index form = index->rd_index;
	List *names = NIL;

	if (form->indisunique && form->indimmediate && form->indisvalid &&
		!RelationGetIndexPredicate(index) && !RelationGetIndexExpressions(index))
	{
		for (int i = 0; i < form->indnkeyatts; i++)
			names = lappend(names, makeString(get_attname(
									   form->indrelid, form->indkey.values[i], false)));
	}
	index_close(index, AccessShareLock);
	return names;
}

static char *
join_identifiers(List *names)
{
	StringInfoData text;
	ListCell *cell;

	initStringInfo(&text);
	foreach(cell, names)
		appendStringInfo(&text, "%s%s", text.len > 0 ? ", " : "",
						 quote_identifier(strVal(lfirst(cell))));
	return text.data;
}

/* Returns the column names of the replica identity index or primary key, or NIL. */
static List *
get_replica_identity_columns(Relation relation)
{
	List *names = NIL;
	ListCell *cell;

	/* rd_replidindex cannot be used: it is not set for a partitioned table. */
	foreach(cell, RelationGetIndexList(relation))
	{
		if (relation->rd_rel->relreplident == REPLICA_IDENTITY_INDEX ?
				get_index_isreplident(lfirst_oid(cell)) :
				lfirst_oid(cell) == relation->rd_pkindex)
			names = get_unique_index_columns(lfirst_oid(cell));
	}
	return names;
}

/*
 * Returns the key column names: those of the option "primary_key", or else of the
 * replica identity.  Raises an error unless they are unique in "source".
 *
 * A unique index of a partitioned table must include the partition key.  A key that is
 * "_id" is extended to such an index, and MongoDB enforces that "_id" is unique.
 */
static List *
choose_key_columns(const McdcAttributeMapping *mapping, Relation source)
{
	const McdcForeignTable *table = mapping->target;
	List *columns =
		mcdc_get_primary_key_columns(table->options, table->columns, table->ncolumns);
	List *identity_names = get_replica_identity_columns(source);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names =
			lappend(names, makeString(pstrdup(((McdcColumn *) lfirst(cell))->name)));
	if (names == NIL ||
		(source->rd_rel->relkind == RELKIND_PARTITIONED_TABLE &&
		 list_length(columns) == 1 && mcdc_column_is_id(linitial(columns)) &&
		 list_difference(names, identity_names) == NIL))
		names = identity_names;
	if (names == NIL)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("table %s has no primary key or replica identity index",
				   mcdc_get_qualified_name(mapping->source_relid)),
			errhint(
				"Add one that is not deferrable: ALTER TABLE %s ADD PRIMARY KEY (...)",
				mcdc_get_qualified_name(mapping->source_relid)));

	foreach(cell, RelationGetIndexList(source))
	{
		List *index_columns = get_unique_index_columns(lfirst_oid(cell));

		if (index_columns != NIL && list_difference(index_columns, names) == NIL)
			return names;
	}
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("key (%s) is not unique in table %s", join_identifiers(names),
				   mcdc_get_qualified_name(mapping->source_relid)),
			errhint("Name the table's own key in the option \"primary_key\", or run "
					"ALTER TABLE %s ADD UNIQUE (%s)",
					mcdc_get_qualified_name(mapping->source_relid),
					join_identifiers(names)));
}

static void
add_key_column(McdcAttributeMapping *mapping, Relation source, const char *name)
{
	Form_pg_attribute attribute;
	ListCell *cell;

	foreach(cell, mapping->attributes)
	{
		McdcMappedAttribute *column = lfirst(cell);

		if (strcmp(column->target->name, name) != 0)
			continue;
		attribute = TupleDescAttr(RelationGetDescr(source),
								  get_attnum(mapping->source_relid, name) - 1);
		if (!attribute->attnotnull || attribute->attgenerated)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg(
					"key column \"%s\" of table %s must be NOT NULL, and not generated",
					name, mcdc_get_qualified_name(mapping->source_relid)),
				errhint(
					"Choose another key, or run ALTER TABLE %s ALTER %s SET NOT NULL",
					mcdc_get_qualified_name(mapping->source_relid),
					quote_identifier(name)));
		column->is_key = true;
		mapping->key = lappend(mapping->key, unconstify(McdcColumn *, column->target));
		return;
	}
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
			errmsg("key column \"%s\" must be in both %s and %s", name,
				   mcdc_get_qualified_name(mapping->source_relid),
				   mcdc_get_qualified_name(mapping->target->relid)),
			errhint("Give the foreign table a column of that name; with OPTIONS (field "
					"'_id') it becomes the document's _id."));
}

/*
 * Raises an error unless the replica identity of "relation" contains the columns "key".
 * The WAL record of a delete has no other columns.
 */
static void
check_replica_identity(Relation relation, List *key)
{
	char identity = relation->rd_rel->relreplident;

	if (relation->rd_rel->relkind == RELKIND_RELATION &&
		identity != REPLICA_IDENTITY_FULL &&
		(identity == REPLICA_IDENTITY_NOTHING ||
		 list_difference(key, get_replica_identity_columns(relation)) != NIL))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("replica identity of table %s does not include the key (%s)",
				   mcdc_get_qualified_name(RelationGetRelid(relation)),
				   join_identifiers(key)),
			errhint("Run ALTER TABLE %s REPLICA IDENTITY USING INDEX with the key's "
					"index, or REPLICA IDENTITY FULL.",
					mcdc_get_qualified_name(RelationGetRelid(relation))));
}

/* PostgreSQL rejects updates if a replica identity has an unpublished column. */
static void
check_no_virtual_identity_columns(Relation relation)
{
	TupleDesc descriptor = RelationGetDescr(relation);
	const char *name = mcdc_get_qualified_name(RelationGetRelid(relation));

	if (relation->rd_rel->relreplident != REPLICA_IDENTITY_FULL)
		return;
	for (int i = 0; i < descriptor->natts; i++)
	{
		if (TupleDescAttr(descriptor, i)->attgenerated == ATTRIBUTE_GENERATED_VIRTUAL)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s has both a virtual column and REPLICA IDENTITY FULL",
					   name),
				errdetail(
					"PostgreSQL would reject updates of the table while it is published."),
				errhint("Make the column STORED, or run ALTER TABLE %s REPLICA "
						"IDENTITY USING INDEX with the key's index.",
						name));
	}
}

McdcAttributeMapping *
mcdc_build_attribute_mapping(Oid source_relid, Oid target_relid, Jsonb *options)
{
	McdcAttributeMapping *mapping = palloc0(sizeof(McdcAttributeMapping));
	Relation source = relation_open(source_relid, AccessShareLock);
	Relation target = relation_open(target_relid, AccessShareLock);
	List *key;
	ListCell *cell;

	check_source_relation(source);
	mapping->source_relid = source_relid;
	mapping->source_name = mcdc_get_qualified_name(source_relid);
	mapping->tree_relids =
		source->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ?
			find_all_inheritors(source_relid, AccessShareLock, NULL) :
			list_make1_oid(source_relid);
	mapping->target = mcdc_load_foreign_table(target);
	mapping->target->options =
		mcdc_options_from_jsonb(mapping->target->options, options, MCDC_ON_OUTBOUND);
	mapping->applies_deletes = mcdc_strategy_applies_deletes(mapping->target->options);
	mapping->uses_partial_updates =
		mcdc_strategy_uses_partial_updates(mapping->target->options);
	mapping->econtext = CreateStandaloneExprContext();
	check_target_table(mapping->target);
	map_columns(mapping);

	key = choose_key_columns(mapping, source);
	foreach(cell, key)
		add_key_column(mapping, source, strVal(lfirst(cell)));
	foreach(cell, mapping->key)
		mapping->key_extends_id |=
			list_length(key) > 1 && mcdc_column_is_id(lfirst(cell));
	foreach(cell, mapping->tree_relids)
	{
		Relation relation = relation_open(lfirst_oid(cell), NoLock);

		check_source_relation(relation);
		check_replica_identity(relation, key);
		check_no_virtual_identity_columns(relation);
		relation_close(relation, NoLock);
	}
	foreach(cell, mapping->attributes)
		prepare_casts(lfirst(cell));
	relation_close(target, NoLock);
	relation_close(source, NoLock);
	return mapping;
}

McdcSink *
mcdc_create_mapping_sink(const McdcAttributeMapping *mapping,
						 McdcConnection *connection, McdcWriteHandler *handler)
{
	return mcdc_sink_create(&(McdcSinkSpec){.table = mapping->target,
											.connection = connection,
											.key = mapping->key,
											.command = InvalidCommandId,
											.write_handler = handler,
											.may_buffer = true});
}

static Datum
evaluate_cast(const McdcAttributeMapping *mapping, ExprState *cast, Datum value,
			  bool *isnull)
{
	mapping->econtext->caseValue_datum = value;
	mapping->econtext->caseValue_isNull = *isnull;
	return ExecEvalExpr(cast, mapping->econtext, isnull);
}

/* Returns whether "cast_value" casts back to "source_value". */
static bool
cast_is_lossless(const McdcAttributeMapping *mapping, const McdcMappedAttribute *column,
				 Datum source_value, Datum cast_value)
{
	bool isnull = false;
	Datum round_trip_value =
		evaluate_cast(mapping, column->inverse_cast, cast_value, &isnull);

	return !isnull &&
		   DatumGetBool(FunctionCall2Coll(column->equality_function, C_COLLATION_OID,
										  source_value, round_trip_value));
}

[[noreturn]] static void
report_lossy_cast(const McdcAttributeMapping *mapping,
				  const McdcMappedAttribute *column)
{
	ereport(
		ERROR, errcode(ERRCODE_DATA_EXCEPTION),
		errmsg(
			"value of column \"%s\" of table %s cannot be cast to type %s without loss",
			column->target->name, mapping->source_name,
			format_type_with_typemod(column->target->type, column->target->typmod)),
		column->is_key ?
			errdetail("A lossy cast could map two keys to the same document.") :
			0,
		errhint("Give the foreign table's column the source's type, or text."));
}

void
mcdc_store_source_value(McdcAttributeMapping *mapping,
						const McdcMappedAttribute *column, Datum value, bool isnull)
{
	int index = column->target->attnum - 1;

	if (column->cast != NULL)
	{
		Datum original = value;

		mapping->current_column = column;
		value = evaluate_cast(mapping, column->cast, original, &isnull);
		if (column->inverse_cast != NULL && !isnull &&
			!cast_is_lossless(mapping, column, original, value))
		{
			if (column->is_key || !mapping->tolerates_loss)
				report_lossy_cast(mapping, column);
			mapping->row_is_lossy = true;
		}
		mapping->current_column = NULL;
	}
	mapping->row.data.values[index] = value;
	mapping->row.data.nulls[index] = isnull;
	mapping->write_modes[index] = MCDC_COLUMN_ASSIGNED;
}

void
mcdc_store_source_row(McdcAttributeMapping *mapping, const Datum *values,
					  const bool *nulls)
{
	for (int i = 0; i < list_length(mapping->attributes); i++)
		mcdc_store_source_value(mapping, list_nth(mapping->attributes, i), values[i],
								nulls[i]);
}

void
mcdc_add_row_error_context(const McdcAttributeMapping *mapping, List *key_values)
{
	StringInfoData key;
	ListCell *cell;

	initStringInfo(&key);
	foreach(cell, key_values)
		appendStringInfo(&key, "%s%s", foreach_current_index(cell) > 0 ? ", " : "",
						 (char *) lfirst(cell));
	if (mapping->current_column != NULL)
		errcontext("casting column \"%s\"", mapping->current_column->target->name);
	errcontext("replicating the row with key (%s) of table %s", key.data,
			   mapping->source_name);
}

char *
mcdc_build_source_query(const McdcAttributeMapping *mapping, Oid relid)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, mapping->attributes)
		names = lappend(
			names,
			makeString(pstrdup(((McdcMappedAttribute *) lfirst(cell))->target->name)));

	/* A partition is read through its parent, on which the user has privileges. */
	return psprintf("SELECT %s FROM %s%s WHERE %s", join_identifiers(names),
					list_length(mapping->tree_relids) > 1 ? "" : "ONLY ",
					mcdc_get_qualified_name(mapping->source_relid),
					relid == mapping->source_relid ?
						"true" :
						psprintf("tableoid OPERATOR(pg_catalog.=) %u", relid));
}
