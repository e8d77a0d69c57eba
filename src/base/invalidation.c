/*
 * invalidation.c
 *		Records when catalog objects were last invalidated.
 *
 * Objects are hashed into a fixed number of buckets, each of which has the value of a
 * global counter at its last invalidation.  So cached values need not be registered
 * here, and can be freed with their memory context.  A hash collision only causes an
 * unnecessary rebuild.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "base/invalidation.h"

#define OBJECT_BUCKET_COUNT 4096

enum
{
	GLOBAL_BUCKET,	   /* on which every cached value depends */
	ENUM_BUCKET,	   /* the labels of all enum types */
	CONSTRAINT_BUCKET, /* all constraints, including those of domains */
	FIRST_OBJECT_BUCKET
};

static uint64 invalidation_count;
static uint64 invalidated_at[FIRST_OBJECT_BUCKET + OBJECT_BUCKET_COUNT];

static int
get_object_bucket(uint32 hash_value)
{
	return FIRST_OBJECT_BUCKET + (int) (hash_value % OBJECT_BUCKET_COUNT);
}

static void
invalidate_bucket(int bucket)
{
	invalidated_at[bucket] = ++invalidation_count;
}

/* InvalidOid means that all relations are invalidated. */
static void
relation_callback(Datum arg, Oid relid)
{
	invalidate_bucket(OidIsValid(relid) ? get_object_bucket(murmurhash32(relid)) :
										  GLOBAL_BUCKET);
}

/* A hash value of 0 means that all types are invalidated. */
static void
type_callback(Datum arg, int cache_id, uint32 hash_value)
{
	invalidate_bucket(hash_value != 0 ? get_object_bucket(hash_value) : GLOBAL_BUCKET);
}

static void
catalog_callback(Datum bucket, int cache_id, uint32 hash_value)
{
	invalidate_bucket(DatumGetInt32(bucket));
}

static void
register_callbacks(void)
{
	static const int global_caches[] = {AUTHOID, AUTHMEMROLEMEM, FOREIGNSERVEROID,
										USERMAPPINGOID, PROCOID};

	CacheRegisterRelcacheCallback(relation_callback, (Datum) 0);
	CacheRegisterSyscacheCallback(TYPEOID, type_callback, (Datum) 0);
	CacheRegisterSyscacheCallback(ENUMOID, catalog_callback,
								  Int32GetDatum(ENUM_BUCKET));
	CacheRegisterSyscacheCallback(CONSTROID, catalog_callback,
								  Int32GetDatum(CONSTRAINT_BUCKET));
	for (int i = 0; i < lengthof(global_caches); i++)
		CacheRegisterSyscacheCallback(global_caches[i], catalog_callback,
									  Int32GetDatum(GLOBAL_BUCKET));
}

uint64
mcdc_get_invalidation_count(void)
{
	if (invalidation_count == 0)
	{
		register_callbacks();
		invalidate_bucket(GLOBAL_BUCKET);
	}
	return invalidation_count;
}

static void
add_bucket(McdcDependencies *dependencies, int bucket)
{
	dependencies->buckets = bms_add_member(dependencies->buckets, bucket);
}

void
mcdc_init_dependencies(McdcDependencies *dependencies)
{
	*dependencies = (McdcDependencies){.valid_at = mcdc_get_invalidation_count()};
}

static void
depend_on_type(McdcDependencies *dependencies, Oid type)
{
	check_stack_depth();
	add_bucket(dependencies, get_object_bucket(GetSysCacheHashValue1(
								 TYPEOID, ObjectIdGetDatum(type))));
	switch (get_typtype(type))
	{
		case TYPTYPE_COMPOSITE:
			mcdc_depend_on_relation(dependencies, get_typ_typrelid(type));
			break;
		case TYPTYPE_DOMAIN:
			add_bucket(dependencies, CONSTRAINT_BUCKET);
			depend_on_type(dependencies, getBaseType(type));
			break;
		case TYPTYPE_ENUM:
			add_bucket(dependencies, ENUM_BUCKET);
			break;
		default:
			if (type_is_array(type))
				depend_on_type(dependencies, get_element_type(type));
			break;
	}
}

void
mcdc_depend_on_relation(McdcDependencies *dependencies, Oid relid)
{
	TupleDesc descriptor = lookup_rowtype_tupdesc(get_rel_type_id(relid), -1);

	add_bucket(dependencies, get_object_bucket(murmurhash32(relid)));
	for (int i = 0; i < descriptor->natts; i++)
		if (!TupleDescAttr(descriptor, i)->attisdropped)
			depend_on_type(dependencies, TupleDescAttr(descriptor, i)->atttypid);
	ReleaseTupleDesc(descriptor);
}

bool
mcdc_dependencies_are_valid(McdcDependencies *dependencies)
{
	int bucket = -1;

	if (dependencies->valid_at == mcdc_get_invalidation_count())
		return true;
	if (invalidated_at[GLOBAL_BUCKET] > dependencies->valid_at)
		return false;
	while ((bucket = bms_next_member(dependencies->buckets, bucket)) >= 0)
		if (invalidated_at[bucket] > dependencies->valid_at)
			return false;
	dependencies->valid_at = invalidation_count;
	return true;
}
