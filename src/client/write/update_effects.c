/*
 * update_effects.c
 *		The set of values that a batch of updates assigns, by key and field path.
 *
 * A batch can update a document several times, and can stop after any update.  The set
 * accepts all of the resulting states without reproducing how MongoDB applies updates.
 *
 * Each effect is also stored without its key.  That form applies to a document whose
 * key equals no update's, which was matched under a collation or by a multi-document
 * update.
 */
#include "postgres.h"

#include "base/key_digest.h"
#include "client/write/undo_capture.h"
#include "client/write/update_effects.h"
#include "document/raw_bson.h"
#include "document/value_compare.h"

#define ANY_KEY MCDC_INITIAL_KEY_DIGEST

typedef enum EffectKind : uint64
{
	EFFECT_MATCHED,		   /* of a key: it has an update */
	EFFECT_SKIPPED,		   /* of a key: it has an update that was not applied */
	EFFECT_VALUE,		   /* the path is assigned a specific value */
	EFFECT_REPLACED,	   /* the path is assigned any value */
	EFFECT_REMOVED,		   /* the path is unset */
	EFFECT_CHILD_MODIFIED, /* a longer path is assigned or unset */
} EffectKind;

typedef struct Effect
{
	McdcKeyDigest digest;
	int update_index; /* of the last update that has the effect */
} Effect;

struct McdcUpdateEffects
{
	HTAB *table;
	McdcDoc key_fields; /* the key of one update; all have the same field names */
	bool has_collation; /* unequal keys can match one document */
	int update_index;	/* of the update that is being added */
};

/* A path is the digest of a key, extended with each path component. */
static McdcKeyDigest
extend_path(McdcKeyDigest path, const char *name, size_t length)
{
	return mcdc_extend_key_digest(path, name, (int) length);
}

static McdcKeyDigest
make_effect(McdcKeyDigest path, EffectKind kind, const bson_value_t *value)
{
	uint64 words[] = {kind, value ? mcdc_hash_unordered_value(value) : 0};

	return mcdc_extend_key_digest(path, words, sizeof(words));
}

static void
add_effect(McdcUpdateEffects *effects, McdcKeyDigest path, EffectKind kind,
		   const bson_value_t *value)
{
	McdcKeyDigest digest = make_effect(path, kind, value);
	Effect *effect = hash_search(effects->table, &digest, HASH_ENTER, NULL);

	effect->update_index = effects->update_index;
}

static const Effect *
find_effect(const McdcUpdateEffects *effects, McdcKeyDigest path, EffectKind kind,
			const bson_value_t *value)
{
	McdcKeyDigest digest = make_effect(path, kind, value);

	return hash_search(effects->table, &digest, HASH_FIND, NULL);
}

/* With "with_children", a later update of the batch may modify part of "value". */
static void
add_assignment(McdcUpdateEffects *effects, McdcKeyDigest path,
			   const bson_value_t *value, bool with_children)
{
	McdcDoc doc = mcdc_value_get_document(value);
	McdcBsonIter iter;
	McdcField field;

	add_effect(effects, path, EFFECT_VALUE, value);
	if (doc == NULL || !with_children)
		return;
	check_stack_depth();
	add_effect(effects, path, EFFECT_REPLACED, NULL);
	for (iter = mcdc_iterate_fields(doc); mcdc_next_field(&iter, &field);)
		add_assignment(effects, extend_path(path, field.name, strlen(field.name)),
					   &field.value, true);
}

/* Adds the effects of the operator "operator_field" on the document with "key". */
static void
add_operator(McdcUpdateEffects *effects, McdcKeyDigest key,
			 const McdcField *operator_field, bool with_children)
{
	McdcBsonIter iter =
		mcdc_iterate_fields(mcdc_value_get_document(&operator_field->value));
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		McdcKeyDigest path = key;

		for (const char *name = field.name;; name++)
		{
			size_t length = strcspn(name, ".");

			add_effect(effects, path, EFFECT_CHILD_MODIFIED, NULL);
			path = extend_path(path, name, length);
			name += length;
			if (*name == '\0')
				break;
		}
		if (strcmp(operator_field->name, "$unset") == 0)
			add_effect(effects, path, EFFECT_REMOVED, NULL);
		else
			add_assignment(effects, path, &field.value, with_children);
	}
}

static void
add_update(McdcUpdateEffects *effects, McdcKeyDigest key, McdcDoc update,
		   bool with_children)
{
	McdcBsonIter iter = mcdc_iterate_fields(update);
	bson_value_t replacement = mcdc_make_doc_value(update);
	McdcField field;

	add_effect(effects, key, EFFECT_MATCHED, NULL);
	if (!mcdc_next_field(&iter, &field) || field.name[0] != '$')
		add_assignment(effects, key, &replacement, with_children);
	else
		do
			add_operator(effects, key, &field, with_children);
		while (mcdc_next_field(&iter, &field));
}

/*
 * Returns the digest of the values that "doc" has in the fields of "key_fields", or if
 * "doc" is NULL, of the values that "key_fields" matches.
 */
static McdcKeyDigest
hash_key(McdcDoc key_fields, McdcDoc doc)
{
	McdcBsonIter iter = mcdc_iterate_fields(key_fields);
	McdcKeyDigest key = ANY_KEY;
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		bson_value_t value = {.value_type = BSON_TYPE_NULL};
		bson_iter_t doc_iter;

		if (doc == NULL)
			(void) mcdc_get_equality_operand(&field.value, &value);
		else if (mcdc_doc_find(doc, field.name, &doc_iter))
			value = *bson_iter_value(&doc_iter);
		key = make_effect(key, EFFECT_VALUE, &value);
	}
	return key;
}

McdcUpdateEffects *
mcdc_collect_update_effects(const McdcUndoRecord *record, int applied_count)
{
	McdcUpdateEffects *effects = palloc(sizeof(McdcUpdateEffects));
	McdcBsonIter iter = mcdc_iterate_fields(record->writes);

	/* A batch of several updates is small, so this limits the size of the set. */
	bool with_children = mcdc_count_fields(record->writes) > 1;
	McdcField element;

	*effects = (McdcUpdateEffects){.table = mcdc_create_key_hash_table(sizeof(Effect)),
								   .key_fields = mcdc_empty_doc,
								   .has_collation = record->traits.has_collation};
	for (; mcdc_next_field(&iter, &element); effects->update_index++)
	{
		McdcDoc statement = mcdc_value_get_document(&element.value);
		McdcDoc update = mcdc_doc_get_document(statement, "u");
		McdcKeyDigest key;

		CHECK_FOR_INTERRUPTS();
		if (!record->matches_many)
			effects->key_fields = mcdc_get_statement_key(statement);
		key = hash_key(effects->key_fields, NULL);
		if (effects->update_index >= applied_count)
		{
			add_effect(effects, key, EFFECT_SKIPPED, NULL);
			continue;
		}
		add_update(effects, key, update, with_children);
		add_update(effects, ANY_KEY, update, with_children);
	}
	return effects;
}

/*
 * Finds field "name" of "doc".  Two versions of a document mostly have the same field
 * order, so this first tries the field at "position", and advances that.
 */
static const bson_value_t *
find_corresponding_field(McdcDoc doc, McdcBsonIter *position, const char *name,
						 McdcField *field)
{
	McdcBsonIter iter = *position;

	for (int pass = 0; pass < 2; pass++, iter = mcdc_iterate_fields(doc))
	{
		while (mcdc_next_field(&iter, field))
		{
			if (strcmp(field->name, name) == 0)
			{
				*position = iter;
				return &field->value;
			}
		}
	}
	return NULL;
}

/* Returns whether "effects" can change "path" from "before", or NULL, to "current". */
static bool
explains_value(const McdcUpdateEffects *effects, McdcKeyDigest path,
			   const bson_value_t *before, const bson_value_t *current)
{
	McdcDoc current_doc = mcdc_value_get_document(current);
	McdcDoc before_doc = before ? mcdc_value_get_document(before) : NULL;
	McdcBsonIter iter;
	McdcBsonIter position;
	McdcField field;
	McdcField other;

	if ((before != NULL && mcdc_values_identical(before, current)) ||
		find_effect(effects, path, EFFECT_VALUE, current))
		return true;
	if (current_doc == NULL || !find_effect(effects, path, EFFECT_CHILD_MODIFIED, NULL))
		return false;

	check_stack_depth();
	before_doc = before_doc ? before_doc : mcdc_empty_doc;
	position = mcdc_iterate_fields(before_doc);
	for (iter = mcdc_iterate_fields(current_doc); mcdc_next_field(&iter, &field);)
	{
		McdcKeyDigest child = extend_path(path, field.name, strlen(field.name));
		const bson_value_t *old_value =
			find_corresponding_field(before_doc, &position, field.name, &other);

		/* An array has null for each element that is skipped or unset. */
		if (current->value_type == BSON_TYPE_ARRAY &&
			field.value.value_type == BSON_TYPE_NULL &&
			(old_value == NULL || find_effect(effects, child, EFFECT_REMOVED, NULL)))
			continue;
		if (!explains_value(effects, child, old_value, &field.value))
			return false;
	}
	if (find_effect(effects, path, EFFECT_REPLACED, NULL))
		return true;
	position = mcdc_iterate_fields(current_doc);
	for (iter = mcdc_iterate_fields(before_doc); mcdc_next_field(&iter, &field);)
	{
		if (!find_corresponding_field(current_doc, &position, field.name, &other) &&
			!find_effect(effects, extend_path(path, field.name, strlen(field.name)),
						 EFFECT_REMOVED, NULL))
			return false;
	}
	return true;
}

int
mcdc_find_explaining_update(const McdcUpdateEffects *effects, McdcDoc before,
							McdcDoc current)
{
	McdcKeyDigest key = hash_key(effects->key_fields, before ? before : current);
	bson_value_t current_value = mcdc_make_doc_value(current);
	bson_value_t before_value = mcdc_make_doc_value(before ? before : mcdc_empty_doc);
	const Effect *match = find_effect(effects, key, EFFECT_MATCHED, NULL);
	bson_value_t id;

	/* An upsert can take the "_id" of its new document from the filter. */
	if (before == NULL && mcdc_find_field(current, "_id", &id))
		before_value = mcdc_make_single_field_value("_id", id);
	if (match != NULL && explains_value(effects, key, &before_value, &current_value))
		return match->update_index;

	if (!effects->has_collation &&
		(match != NULL || find_effect(effects, key, EFFECT_SKIPPED, NULL)))
		return -1;
	match = find_effect(effects, ANY_KEY, EFFECT_MATCHED, NULL);
	return match && explains_value(effects, ANY_KEY, &before_value, &current_value) ?
			   match->update_index :
			   -1;
}
