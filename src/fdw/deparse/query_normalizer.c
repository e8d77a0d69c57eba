/*
 * query_normalizer.c
 *		Distributes $and over $or, and removes the impossible and the redundant
 * branches.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"
#include "nodes/value.h"

#include "fdw/deparse/query_normalizer.h"

/* MongoDB plans each branch on its own. */
#define MAX_BRANCHES 64

/*
 * The number of comparisons of terms is cubic in the size of a query. After this many,
 * the remaining conditions keep their form.
 */
#define MAX_COMPARISONS 2000000

/* NaN is in no range of numbers, so it counts as a separate type. */
#define NAN_TYPE MCDC_TYPE_BIT(MCDC_BSON_NONE)
#define ANY_TYPE (~(McdcBsonTypeSet) 0)

/* A query that is not taken apart. */
typedef struct Term
{
	McdcDoc query;
	McdcField condition;   /* the only field of "query" */
	McdcBsonTypeSet types; /* of the values that it can match; 0 until computed */
} Term;

typedef struct Disjunction
{
	List *branches; /* Lists of Terms, all of which must match */
	List *fields;	/* Strings: the distinct fields of the terms */
} Disjunction;

typedef struct NormalizerContext
{
	List *compound_indexes;
	List *element_fields;
	int64 comparison_count;
} NormalizerContext;

static Disjunction *parse_query(NormalizerContext *context, McdcDoc query);

static Term *
make_term(McdcDoc query)
{
	Term *term = palloc0(sizeof(Term));
	McdcBsonIter iter = mcdc_iterate_fields(query);

	term->query = query;
	(void) mcdc_next_field(&iter, &term->condition);
	Assert(iter.next == iter.end);
	return term;
}

/* Returns the types of the values that MongoDB compares with "value". */
static McdcBsonTypeSet
get_type_bracket(const bson_value_t *value)
{
	McdcBsonType type = mcdc_get_bson_type(value);

	if (type == MCDC_BSON_DOUBLE && isnan(value->value.v_double))
		return NAN_TYPE;
	if (type == MCDC_BSON_DECIMAL)
		return MCDC_NUMBER_TYPES | NAN_TYPE;
	if (mcdc_bson_type_is_number(type))
		return MCDC_NUMBER_TYPES;
	if (mcdc_value_is_string(value) || type == MCDC_BSON_REGEX)
		return MCDC_STRING_TYPES | MCDC_TYPE_BIT(type);
	return MCDC_TYPE_BIT(type == MCDC_BSON_UUID ? MCDC_BSON_BINARY : type);
}

/* Returns the types of the values that can satisfy the query operator "op". */
static McdcBsonTypeSet
get_operator_types(const McdcField *op)
{
	bool is_type_test = strcmp(op->name, "$type") == 0;
	McdcBsonTypeSet types = 0;
	McdcBsonIter iter;
	McdcField element = {0};

	/* EXPLAIN shows "?" for a value or an array of any type. */
	if (mcdc_value_is_string(&op->value) &&
		strcmp(op->value.value.v_utf8.str, "?") == 0)
		return ANY_TYPE;
	if (strcmp(op->name, "$eq") == 0 || strcmp(op->name, "$regex") == 0 ||
		strncmp(op->name, "$gt", 3) == 0 || strncmp(op->name, "$lt", 3) == 0)
		return get_type_bracket(&op->value);
	if (!is_type_test && strcmp(op->name, "$in") != 0)
		return ANY_TYPE;

	iter = mcdc_iterate_fields(op->value.value.v_doc.data);
	while (mcdc_next_field(&iter, &element))
		types |=
			is_type_test ?
				MCDC_TYPE_BIT(mcdc_parse_bson_type(element.value.value.v_utf8.str)) :
				get_type_bracket(&element.value);
	return is_type_test && (types & MCDC_NUMBER_TYPES) ? types | NAN_TYPE : types;
}

static McdcBsonTypeSet
get_term_types(Term *term)
{
	const bson_value_t *condition = &term->condition.value;
	McdcBsonIter iter;
	McdcField op = {0};

	if (term->types != 0)
		return term->types;
	if (condition->value_type != BSON_TYPE_DOCUMENT)
		return term->types = get_type_bracket(condition);
	term->types = ANY_TYPE;
	iter = mcdc_iterate_fields(condition->value.v_doc.data);
	while (mcdc_next_field(&iter, &op))
		term->types &= get_operator_types(&op);
	return term->types;
}

static bool
is_field_condition(const Term *term)
{
	return term->condition.name[0] != '$';
}

static String *
get_term_field(const Term *term)
{
	return makeString(unconstify(char *, term->condition.name));
}

static bool
exceeds_comparison_limit(const NormalizerContext *context)
{
	return context->comparison_count > MAX_COMPARISONS;
}

static bool
contains_term(NormalizerContext *context, List *branch, const Term *term)
{
	uint32 size = mcdc_doc_size(term->query);
	ListCell *cell;

	foreach(cell, branch)
	{
		McdcDoc query = ((Term *) lfirst(cell))->query;

		context->comparison_count++;
		if (mcdc_doc_size(query) == size && memcmp(query, term->query, size) == 0)
			return true;
	}
	return false;
}

/* Returns true if "term" and a term of "branch" require different types of a field. */
static bool
contradicts_branch(const NormalizerContext *context, List *branch, Term *term)
{
	ListCell *cell;

	foreach(cell, is_field_condition(term) ? branch : NIL)
	{
		Term *other = lfirst(cell);

		if (strcmp(other->condition.name, term->condition.name) == 0 &&
			(get_term_types(other) & get_term_types(term)) == 0)
			return !list_member(context->element_fields, get_term_field(term));
	}
	return false;
}

/* Returns the conjunction of branches "a" and "b", or NIL if it is impossible. */
static List *
intersect_branches(NormalizerContext *context, List *a, List *b)
{
	List *result = list_copy(a);
	ListCell *cell;

	foreach(cell, b)
	{
		if (contradicts_branch(context, a, lfirst(cell)))
			return NIL;
		if (!contains_term(context, a, lfirst(cell)))
			result = lappend(result, lfirst(cell));
	}
	return result;
}

/* Returns true if branch "narrow" has all terms of branch "wide". */
static bool
implies_branch(NormalizerContext *context, List *narrow, List *wide)
{
	ListCell *cell;

	foreach(cell, wide)
		if (!contains_term(context, narrow, lfirst(cell)))
			return false;
	return true;
}

/*
 * Adds "branch" to "disjunction", and omits a branch that implies another. To keep the
 * time linear, only the first MAX_BRANCHES branches are compared.
 */
static void
add_branch(NormalizerContext *context, Disjunction *disjunction, List *branch)
{
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	foreach(cell, disjunction->branches)
	{
		if (foreach_current_index(cell) == MAX_BRANCHES ||
			exceeds_comparison_limit(context))
			break;
		if (implies_branch(context, branch, lfirst(cell)))
			return;
		if (implies_branch(context, lfirst(cell), branch))
			disjunction->branches = foreach_delete_current(disjunction->branches, cell);
	}
	disjunction->branches = lappend(disjunction->branches, branch);
}

static Size
measure_terms(const Disjunction *disjunction)
{
	Size size = 0;
	ListCell *branch;
	ListCell *term;

	foreach(branch, disjunction->branches)
		foreach(term, (List *) lfirst(branch))
			size += mcdc_doc_size(((Term *) lfirst(term))->query);
	return size;
}

/* Replaces "a" with its conjunction with "b". Returns false if that is too large. */
static bool
try_distribute(NormalizerContext *context, Disjunction *a, const Disjunction *b)
{
	Disjunction product = {.fields = list_union(a->fields, b->fields)};
	ListCell *cell_a;
	ListCell *cell_b;

	if (list_length(a->branches) > MAX_BRANCHES ||
		list_length(b->branches) > MAX_BRANCHES)
		return false;
	foreach(cell_a, a->branches)
		foreach(cell_b, b->branches)
		{
			List *branch = intersect_branches(context, lfirst(cell_a), lfirst(cell_b));

			if (branch != NIL)
				add_branch(context, &product, branch);
			if (list_length(product.branches) > MAX_BRANCHES ||
				exceeds_comparison_limit(context))
				return false;
		}
	if (measure_terms(&product) > MCDC_MAX_QUERY_SIZE)
		return false;
	*a = product;
	return true;
}

static bool
have_common_field(List *fields_a, List *fields_b)
{
	ListCell *cell;

	foreach(cell, fields_a)
		if (list_member(fields_b, lfirst(cell)))
			return true;
	return false;
}

/* Returns true if "a" and "b" refer to one field, or to fields of one of "indexes". */
static bool
are_related(const Disjunction *a, const Disjunction *b, List *indexes)
{
	ListCell *cell;

	foreach(cell, indexes)
		if (have_common_field(a->fields, lfirst(cell)) &&
			have_common_field(b->fields, lfirst(cell)))
			return true;
	return have_common_field(a->fields, b->fields);
}

/* Returns the Disjunctions "conjuncts", with the related ones merged. */
static List *
merge_conjuncts(NormalizerContext *context, List *conjuncts, List *indexes)
{
	List *groups = NIL;
	ListCell *conjunct;
	ListCell *group;

	foreach(conjunct, conjuncts)
	{
		CHECK_FOR_INTERRUPTS();
		foreach(group, exceeds_comparison_limit(context) ? NIL : groups)
			if (are_related(lfirst(group), lfirst(conjunct), indexes) &&
				try_distribute(context, lfirst(group), lfirst(conjunct)))
				break;
		if (group == NULL)
			groups = lappend(groups, lfirst(conjunct));
	}
	return groups;
}

static McdcDoc
build_query(const Disjunction *disjunction)
{
	McdcDoc *branches = palloc(sizeof(McdcDoc) * list_length(disjunction->branches));
	ListCell *branch;
	ListCell *term;

	foreach(branch, disjunction->branches)
	{
		List *terms = lfirst(branch);
		McdcDoc *queries = palloc(sizeof(McdcDoc) * list_length(terms));

		foreach(term, terms)
			queries[foreach_current_index(term)] = ((Term *) lfirst(term))->query;
		branches[foreach_current_index(branch)] =
			mcdc_query_combine(false, queries, list_length(terms));
	}
	return mcdc_query_combine(true, branches, list_length(disjunction->branches));
}

/* Returns the conjunction of the Disjunctions "conjuncts". */
static Disjunction *
build_conjunction(NormalizerContext *context, List *conjuncts)
{
	Disjunction *result = palloc0(sizeof(Disjunction));
	List *terms = NIL;
	ListCell *cell;

	/* The conditions on one field come first, because merging them adds few branches.
	 */
	conjuncts = merge_conjuncts(context, conjuncts, NIL);
	conjuncts = merge_conjuncts(context, conjuncts, context->compound_indexes);
	if (list_length(conjuncts) == 1)
		return linitial(conjuncts);

	foreach(cell, conjuncts)
	{
		const Disjunction *conjunct = lfirst(cell);

		if (conjunct->branches == NIL)
			return result;
		if (list_length(conjunct->branches) == 1)
			terms = list_concat(terms, linitial(conjunct->branches));
		else
			terms = lappend(terms, make_term(build_query(conjunct)));
		result->fields = list_concat_unique(result->fields, conjunct->fields);
	}
	result->branches = list_make1(terms);
	return result;
}

static Disjunction *
parse_query(NormalizerContext *context, McdcDoc query)
{
	Disjunction *result = palloc0(sizeof(Disjunction));
	Term *term = make_term(query);
	bool is_or = strcmp(term->condition.name, "$or") == 0;
	List *conjuncts = NIL;
	McdcBsonIter iter;
	McdcField element = {0};
	ListCell *cell;

	if (!is_or && strcmp(term->condition.name, "$and") != 0)
	{
		result->branches = list_make1(list_make1(term));
		result->fields = list_make1(get_term_field(term));
		return result;
	}

	iter = mcdc_iterate_fields(term->condition.value.value.v_doc.data);
	while (mcdc_next_field(&iter, &element))
	{
		Disjunction *operand;

		Assert(element.value.value_type == BSON_TYPE_DOCUMENT);
		operand = parse_query(context, element.value.value.v_doc.data);
		if (!is_or)
		{
			conjuncts = lappend(conjuncts, operand);
			continue;
		}
		foreach(cell, operand->branches)
			add_branch(context, result, lfirst(cell));
		result->fields = list_concat_unique(result->fields, operand->fields);
	}
	return is_or ? result : build_conjunction(context, conjuncts);
}

McdcDoc
mcdc_normalize_query(McdcDoc query, List *compound_indexes, List *element_fields)
{
	NormalizerContext context = {.compound_indexes = compound_indexes,
								 .element_fields = element_fields};
	const Disjunction *disjunction;

	if (query == NULL || query == mcdc_query_match_none)
		return query;
	disjunction = parse_query(&context, query);
	return measure_terms(disjunction) > MCDC_MAX_QUERY_SIZE ? query :
															  build_query(disjunction);
}
