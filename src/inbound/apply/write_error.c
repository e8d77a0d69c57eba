/*
 * write_error.c
 *		Names the table, the user's object and the _id in the errors of a write.
 *
 * Index entries and AFTER triggers are processed later than the change that causes
 * them, so the _id is taken from the row.  The callback must not read the catalogs,
 * because it also runs for the messages that are logged during a lock wait.
 */
#include "postgres.h"

#include "executor/spi.h"

#include "base/compat.h"
#include "inbound/apply/write_error.h"

/* Adds the context line for "object", which is processing the row in "slot". */
static void
report_object(McdcWriteErrorContext *context, const char *object, TupleTableSlot *slot)
{
	bool isnull = true;
	Datum id = TupIsNull(slot) ? 0 :
								 slot_getattr(slot,
											  SPI_fnumber(slot->tts_tupleDescriptor,
														  context->id_column_name),
											  &isnull);

	errcontext("%s of table %s, for the row with _id %s", object, context->table_name,
			   mcdc_format_stored_id(&context->id_formatter, id, isnull));
}

/* A violation names its constraint, but an error in a CHECK expression does not. */
static char *
describe_check_constraints(Relation relation)
{
	const TupleConstr *constraints = RelationGetDescr(relation)->constr;
	StringInfoData text;

	initStringInfo(&text);
	appendStringInfoString(&text, "constraint");
	if (ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION)
		for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
			appendStringInfo(&text, "%s \"%s\"", i > 0 ? " or" : "",
							 constraints->check[i].ccname);
	return text.data;
}

/* Returns the trigger of "info" whose timer is running, or NULL. */
static const Trigger *
find_running_trigger(const ResultRelInfo *info)
{
	for (int i = 0; info->ri_TrigDesc != NULL && i < info->ri_TrigDesc->numtriggers;
		 i++)
		if (!INSTR_TIME_IS_ZERO(info->ri_TrigInstrument[i].starttime))
			return &info->ri_TrigDesc->triggers[i];
	return NULL;
}

/*
 * Reports the index, constraint or BEFORE trigger that "writer" is evaluating.  Returns
 * false if there is none.
 */
static bool
report_current_object(McdcWriteErrorContext *context, const McdcRelationWriter *writer)
{
	const Trigger *trigger = find_running_trigger(writer->result_info);

	if (writer->current_slot == NULL)
		return false;
	if (trigger != NULL)
		report_object(context, psprintf("trigger \"%s\"", trigger->tgname),
					  writer->current_slot);
	else if (writer->current_index != NULL)
		report_object(
			context,
			psprintf("index \"%s\"", RelationGetRelationName(writer->current_index)),
			writer->current_slot);
	else
		report_object(context, describe_check_constraints(writer->relation),
					  writer->current_slot);
	return true;
}

/* Reports the AFTER trigger that is running for one of the ResultRelInfos "infos". */
static bool
report_after_trigger(McdcWriteErrorContext *context, List *infos)
{
	ListCell *cell;

	foreach(cell, infos)
	{
		const ResultRelInfo *info = lfirst(cell);
		const Trigger *trigger = find_running_trigger(info);

		if (trigger == NULL)
			continue;

		/* ri_TrigOldSlot holds the event's first tuple, which is NEW for an insert. */
		report_object(context, psprintf("trigger \"%s\"", trigger->tgname),
					  info->ri_TrigOldSlot);
		return true;
	}
	return false;
}

static void
add_error_context(void *arg)
{
	McdcWriteErrorContext *context = arg;
	const EState *estate =
		((McdcRelationWriter *) linitial(*context->relation_writers))->estate;
	ListCell *cell;

	foreach(cell, *context->relation_writers)
		if (report_current_object(context, lfirst(cell)))
			return;
	if (!report_after_trigger(context, estate->es_opened_result_relations) &&
		!report_after_trigger(context, estate->es_tuple_routing_result_relations) &&
		!report_after_trigger(context, estate->es_trig_target_relations))
		errcontext("writing table %s", context->table_name);
}

void
mcdc_push_write_error_context(McdcWriteErrorContext *context, Oid relid,
							  const McdcColumnMapping *mapping,
							  List *const *relation_writers)
{
	const McdcColumn *id_column = mcdc_get_mapped_id_column(mapping);

	*context = (McdcWriteErrorContext){
		.callback = {error_context_stack, add_error_context, context},
		.table_name = mcdc_get_qualified_name(relid),
		.id_column_name = pstrdup(id_column->name),
		.relation_writers = relation_writers};
	mcdc_init_id_formatter(&context->id_formatter, mapping);
	error_context_stack = &context->callback;
}
