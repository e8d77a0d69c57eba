/*
 * row_identity.c
 *		Passes a row's document through a plan. The mechanism is private to this file.
 *
 * The planner accepts only a Var as a row identity, and a table need not have a column
 * that holds the whole document. So the Var has type bytea and the attribute number of
 * cmax, a system column that has no meaning in a foreign table. A user's reference to
 * cmax has type cid, which distinguishes the two. In the scan's projection, the Var is
 * replaced by a CaseTestExpr, which reads ExprContext.caseValue_datum.
 *
 * A sort or a join can spill the value to a temporary file.  It therefore consists of a
 * nonce of temp_encryption.h and the document, which is encrypted unless the nonce is
 * 0.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type_d.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "optimizer/appendinfo.h"

#include "base/compat.h"
#include "base/temp_encryption.h"
#include "fdw/modify/row_identity.h"

#define IDENTITY_ATTNUM MaxCommandIdAttributeNumber

void
mcdc_add_row_identity(PlannerInfo *root, Index rtindex, RangeTblEntry *entry,
					  Relation relation)
{
	add_row_identity_var(
		root, makeVar((int) rtindex, IDENTITY_ATTNUM, BYTEAOID, -1, InvalidOid, 0),
		rtindex, MCDC_ROW_IDENTITY_NAME);
}

AttrNumber
mcdc_row_identity_find(ModifyTableState *state)
{
	AttrNumber attno = ExecFindJunkAttributeInTlist(
		outerPlanState(state)->plan->targetlist, MCDC_ROW_IDENTITY_NAME);

	if (!AttributeNumberIsValid(attno))
		elog(ERROR, "could not find junk column \"%s\"", MCDC_ROW_IDENTITY_NAME);
	return attno;
}

McdcDoc
mcdc_row_identity_get_document(TupleTableSlot *plan_slot, AttrNumber attno)
{
	bool isnull;
	Datum identity = ExecGetJunkAttribute(plan_slot, attno, &isnull);
	bytea *bytes;
	char *doc;
	Size size;
	uint64 nonce;

	if (isnull)
		elog(ERROR, "junk column \"%s\" is NULL", MCDC_ROW_IDENTITY_NAME);
	bytes = DatumGetByteaPP(identity);
	memcpy(&nonce, VARDATA_ANY(bytes), sizeof(nonce));
	doc = VARDATA_ANY(bytes) + sizeof(nonce);
	size = VARSIZE_ANY_EXHDR(bytes) - sizeof(nonce);
	if (nonce != 0)
	{
		doc = memcpy(palloc(size), doc, size);
		mcdc_apply_keystream(nonce, 0, doc, (int64) size);
	}
	Assert(mcdc_doc_size((McdcDoc) doc) == size);
	return (McdcDoc) doc;
}

static bool
is_row_identity_var(const Expr *expr)
{
	const Var *var = (const Var *) expr;

	return IsA(expr, Var) && var->varattno == IDENTITY_ATTNUM &&
		   var->vartype == BYTEAOID;
}

bool
mcdc_row_identity_begin_scan(ForeignScanState *node)
{
	PlanState *state = &node->ss.ps;
	List *targets = NIL;
	bool found = false;
	ListCell *cell;

	foreach(cell, state->plan->targetlist)
	{
		TargetEntry *entry = lfirst(cell);

		if (is_row_identity_var(entry->expr))
		{
			CaseTestExpr *placeholder = makeNode(CaseTestExpr);

			placeholder->typeId = BYTEAOID;
			placeholder->typeMod = -1;
			entry = flatCopyTargetEntry(entry);
			entry->expr = (Expr *) placeholder;
			found = true;
		}
		targets = lappend(targets, entry);
	}
	if (found)
		state->ps_ProjInfo = ExecBuildProjectionInfo(
			targets, state->ps_ExprContext, state->ps_ResultTupleSlot, state,
			node->ss.ss_ScanTupleSlot->tts_tupleDescriptor);
	list_free(targets);
	return found;
}

void
mcdc_row_identity_store(ForeignScanState *node, McdcDoc doc)
{
	ExprContext *context = node->ss.ps.ps_ExprContext;
	uint32 size = mcdc_doc_size(doc);
	uint64 nonce = mcdc_generate_temp_nonce();
	Size total_size = VARHDRSZ + sizeof(nonce) + size;
	bytea *bytes = MemoryContextAlloc(context->ecxt_per_tuple_memory, total_size);

	SET_VARSIZE(bytes, total_size);
	memcpy(VARDATA(bytes), &nonce, sizeof(nonce));
	memcpy(VARDATA(bytes) + sizeof(nonce), doc, size);
	if (nonce != 0)
		mcdc_apply_keystream(nonce, 0, VARDATA(bytes) + sizeof(nonce), size);
	context->caseValue_datum = PointerGetDatum(bytes);
	context->caseValue_isNull = false;
}
