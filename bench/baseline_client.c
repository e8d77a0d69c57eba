/*
 * baseline_client.c
 *		The benchmark's baselines: each job is done with libmongoc alone.
 *		It also writes the generated documents.
 *
 * Usage: baseline_client URI DATABASE COLLECTION JOB COUNT ARGUMENT
 *
 * Prints the seconds that the job took.  Connecting and building requests are not
 * timed, and a job that does not reach COUNT documents fails.
 */
#include <err.h>
#include <mongoc/mongoc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KEYS_PER_QUERY 5000
#define WRITES_PER_BULK 100000
#define WRITES_PER_SECOND 500

/* A prime: multiples of it visit each document once, in non-sequential order. */
#define STRIDE INT64_C(15485863)

typedef void (*AddWrite)(mongoc_bulk_operation_t *bulk, int64_t n);

static mongoc_collection_t *collection;
static mongoc_collection_t *items; /* in the same database */
static bson_error_t error;
static int64_t timed_microseconds;

static void
start_clock(void)
{
	timed_microseconds -= bson_get_monotonic_time();
}

static void
stop_clock(void)
{
	timed_microseconds += bson_get_monotonic_time();
}

static void
check_success(bool succeeded)
{
	if (!succeeded)
		errx(EXIT_FAILURE, "%s", error.message);
}

static void
append_id(bson_t *document, const char *name, int64_t n)
{
	char hex[25];
	bson_oid_t id;

	snprintf(hex, sizeof(hex), "65000000%016" PRIx64, n);
	bson_oid_init_from_string(&id, hex);
	BSON_APPEND_OID(document, name, &id);
}

static bson_t *
create_key(int64_t n)
{
	bson_t *key = bson_new();

	append_id(key, "_id", n);
	return key;
}

/* Appends every field of reference document n except _id. */
static void
append_fields(bson_t *document, int64_t n)
{
	char name[32];
	char email[48];
	char street[32];
	char amount[32];
	bson_decimal128_t price;
	int32_t small = (int32_t) (n % 9) + 1;

	snprintf(name, sizeof(name), "Customer %08" PRId64, n);
	snprintf(email, sizeof(email), "customer.%08" PRId64 "@mx.example.com", n);
	snprintf(street, sizeof(street), "%04" PRId64 " Mill Lane", n % 9973);
	snprintf(amount, sizeof(amount), "%" PRId64 ".%02" PRId64, n % 997, n % 100);
	bson_decimal128_from_string(amount, &price);

#define ITEM(code, quantity)                                                           \
	"{", "sku", BCON_UTF8(code), "qty", BCON_INT32(quantity), "cost",                  \
		BCON_DOUBLE((quantity) * 1.25), "}"

	/* clang-format off */
	BCON_APPEND(document,
				"n", BCON_INT32((int32_t) n),
				"visits", BCON_INT64(n * 1009),
				"name", BCON_UTF8(name),
				"email", BCON_UTF8(email),
				"price", BCON_DECIMAL128(&price),
				"score", BCON_DOUBLE((double) n / 7),
				"active", BCON_BOOL(n % 3 != 0),
				"created", BCON_DATE_TIME(INT64_C(1700000000000) + n * 1001),
				"tags", "[", "retail", "newsletter", "priority", "]",
				"address", "{", "street", BCON_UTF8(street), "city", "Lyon",
								"zip", BCON_INT32(69000 + small), "}",
				"items", "[", ITEM("A-1001", small), ITEM("B-2002", small + 1),
							  ITEM("C-3003", small + 2), "]");
	/* clang-format on */
}

static void
add_insert(mongoc_bulk_operation_t *bulk, int64_t n)
{
	bson_t *document = create_key(n);

	append_fields(document, n);
	check_success(mongoc_bulk_operation_insert_with_opts(bulk, document, NULL, &error));
	bson_destroy(document);
}

static void
add_small_insert(mongoc_bulk_operation_t *bulk, int64_t n)
{
	bson_t *document = BCON_NEW("n", BCON_INT32((int32_t) n));

	check_success(mongoc_bulk_operation_insert_with_opts(bulk, document, NULL, &error));
	bson_destroy(document);
}

static void
add_next_item(mongoc_bulk_operation_t *bulk, int64_t n)
{
	static mongoc_cursor_t *cursor;
	const bson_t *document;

	if (cursor == NULL)
		cursor = mongoc_collection_find_with_opts(items, bson_new(), NULL, NULL);
	check_success(mongoc_cursor_next(cursor, &document) &&
				  mongoc_bulk_operation_insert_with_opts(bulk, document, NULL, &error));
}

static void
add_set(mongoc_bulk_operation_t *bulk, int64_t n, bson_t *fields, bool upsert)
{
	bson_t *key = create_key(n);
	bson_t *update = BCON_NEW("$set", BCON_DOCUMENT(fields));

	mongoc_bulk_operation_update_one(bulk, key, update, upsert);
	bson_destroy(update);
	bson_destroy(key);
	bson_destroy(fields);
}

/* The clock gives a value that the document did not have: no update is a no-op. */
static int64_t
get_unique_value(void)
{
	static int64_t value;

	return value = BSON_MAX(value + 1, bson_get_monotonic_time());
}

static void
add_update(mongoc_bulk_operation_t *bulk, int64_t n)
{
	add_set(bulk, n, BCON_NEW("visits", BCON_INT64(get_unique_value())), false);
}

static void
add_nested_update(mongoc_bulk_operation_t *bulk, int64_t n)
{
	int32_t zip = (int32_t) (get_unique_value() % INT32_MAX);

	add_set(bulk, n, BCON_NEW("address.zip", BCON_INT32(zip)), false);
}

static void
add_upsert(mongoc_bulk_operation_t *bulk, int64_t n)
{
	bson_t *fields = bson_new();

	append_fields(fields, n);
	add_set(bulk, n, fields, true);
}

static int64_t
get_reply_count(const bson_t *reply, const char *name)
{
	bson_iter_t field;

	return bson_iter_init_find(&field, reply, name) ? bson_iter_as_int64(&field) : 0;
}

/* Returns n, or its permutation over "population" documents if that is not 0. */
static int64_t
get_document_number(int64_t n, int64_t population)
{
	return population ? n * STRIDE % population : n;
}

static int64_t
write_in_bulk(AddWrite add, int64_t count, int64_t population, int per_bulk)
{
	bson_t *options = BCON_NEW("ordered", BCON_BOOL(false));
	int64_t written = 0;

	for (int64_t i = 0; i < count;)
	{
		mongoc_bulk_operation_t *bulk =
			mongoc_collection_create_bulk_operation_with_opts(collection, options);
		bson_t reply;

		do
			add(bulk, get_document_number(i, population));
		while (++i < count && i % per_bulk != 0);

		start_clock();
		check_success(mongoc_bulk_operation_execute(bulk, &reply, &error));
		stop_clock();
		written +=
			get_reply_count(&reply, "nInserted") + get_reply_count(&reply, "nModified");
		bson_destroy(&reply);
		mongoc_bulk_operation_destroy(bulk);
	}
	bson_destroy(options);
	return written;
}

static int64_t
find_and_discard(bson_t *filter)
{
	bson_t *options = BCON_NEW("batchSize", BCON_INT32(INT32_MAX));
	mongoc_cursor_t *cursor;
	const bson_t *document;
	int64_t found = 0;

	start_clock();
	cursor = mongoc_collection_find_with_opts(collection, filter, options, NULL);
	while (mongoc_cursor_next(cursor, &document))
		found++;
	stop_clock();
	check_success(!mongoc_cursor_error(cursor, &error));
	mongoc_cursor_destroy(cursor);
	bson_destroy(options);
	bson_destroy(filter);
	return found;
}

static int64_t
find_singly(int64_t count, int64_t population)
{
	int64_t found = 0;

	for (int64_t i = 0; i < count; i++)
		found += find_and_discard(create_key(i % population));
	return found;
}

static int64_t
delete_matching(bson_t *filter)
{
	bson_t reply;
	int64_t deleted;

	start_clock();
	check_success(
		mongoc_collection_delete_many(collection, filter, NULL, &reply, &error));
	stop_clock();
	deleted = get_reply_count(&reply, "deletedCount");
	bson_destroy(&reply);
	bson_destroy(filter);
	return deleted;
}

/* Calls "execute" with one $in filter for each batch of keys. */
static int64_t
execute_in_key_batches(int64_t (*execute)(bson_t *filter), int64_t count,
					   int64_t population)
{
	int64_t found = 0;

	for (int64_t first = 0; first < count; first += KEYS_PER_QUERY)
	{
		bson_t *keys = bson_new();

		for (int i = 0; i < KEYS_PER_QUERY && first + i < count; i++)
		{
			char index[16];

			snprintf(index, sizeof(index), "%d", i);
			append_id(keys, index, get_document_number(first + i, population));
		}
		found += execute(BCON_NEW("_id", "{", "$in", BCON_ARRAY(keys), "}"));
		bson_destroy(keys);
	}
	return found;
}

/* Discards the events from a cluster time on, given as seconds << 32 | increment. */
static int64_t
discard_events(int64_t count, int64_t start_time, const char *full_document)
{
	bson_t *pipeline = bson_new();
	bson_t *options = BCON_NEW("fullDocument", BCON_UTF8(full_document), "batchSize",
							   BCON_INT32(INT32_MAX), "maxAwaitTimeMS", BCON_INT64(1));
	mongoc_change_stream_t *stream;
	const bson_t *event;
	int64_t seen = 0;

	BSON_APPEND_TIMESTAMP(options, "startAtOperationTime",
						  (uint32_t) (start_time >> 32), (uint32_t) start_time);
	start_clock();
	stream = mongoc_collection_watch(collection, pipeline, options);
	while (seen < count)
	{
		if (mongoc_change_stream_next(stream, &event))
			seen++;
		else
			check_success(!mongoc_change_stream_error_document(stream, &error, NULL));
	}
	stop_clock();
	mongoc_change_stream_destroy(stream);
	bson_destroy(options);
	bson_destroy(pipeline);
	return seen;
}

/* Inserts one document at a time at a steady rate, each with the monotonic clock in
 * "sent". */
static int64_t
insert_paced(int64_t count, int64_t first)
{
	int64_t started = bson_get_monotonic_time();

	for (int64_t i = 0; i < count; i++)
	{
		bson_t *document = create_key(first + i);
		int64_t deadline = started + i * 1000000 / WRITES_PER_SECOND;
		struct timespec until = {deadline / 1000000, deadline % 1000000 * 1000};

		append_fields(document, first + i);
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
		BSON_APPEND_INT64(document, "sent", bson_get_monotonic_time());
		check_success(
			mongoc_collection_insert_one(collection, document, NULL, NULL, &error));
		bson_destroy(document);
	}
	return count;
}

static int64_t
run_job(const char *job, int64_t count, int64_t argument)
{
	if (strcmp(job, "insert") == 0)
		return write_in_bulk(add_insert, count, argument, WRITES_PER_BULK);
	if (strcmp(job, "update") == 0)
		return write_in_bulk(add_update, count, argument, WRITES_PER_BULK);
	if (strcmp(job, "update-nested") == 0)
		return write_in_bulk(add_nested_update, count, argument, WRITES_PER_BULK);
	if (strcmp(job, "upsert") == 0)
		return write_in_bulk(add_upsert, count, argument, WRITES_PER_BULK);
	if (strcmp(job, "copy-items") == 0)
		return write_in_bulk(add_next_item, count, argument, WRITES_PER_BULK);
	if (strcmp(job, "insert-singly") == 0)
		return write_in_bulk(add_small_insert, count, argument, 1);
	if (strcmp(job, "update-singly") == 0)
		return write_in_bulk(add_update, count, argument, 1);
	if (strcmp(job, "delete") == 0)
		return execute_in_key_batches(delete_matching, count, argument);
	if (strcmp(job, "scan") == 0)
		return find_and_discard(bson_new());
	if (strcmp(job, "look-up") == 0)
		return execute_in_key_batches(find_and_discard, count, argument);
	if (strcmp(job, "look-up-singly") == 0)
		return find_singly(count, argument);
	if (strcmp(job, "watch") == 0)
		return discard_events(count, argument, "default");
	if (strcmp(job, "watch-with-lookup") == 0)
		return discard_events(count, argument, "updateLookup");
	if (strcmp(job, "insert-paced") == 0)
		return insert_paced(count, argument);
	errx(EXIT_FAILURE, "unknown job \"%s\"", job);
}

int
main(int argc, char **argv)
{
	mongoc_client_t *client;
	mongoc_write_concern_t *majority;
	int64_t count;
	int64_t done;

	if (argc != 7)
		errx(EXIT_FAILURE, "usage: URI DATABASE COLLECTION JOB COUNT ARGUMENT");
	mongoc_init();
	client = mongoc_client_new(argv[1]);
	majority = mongoc_write_concern_new();
	mongoc_write_concern_set_wmajority(majority, 0);
	mongoc_client_set_write_concern(client, majority);
	collection = mongoc_client_get_collection(client, argv[2], argv[3]);
	items = mongoc_client_get_collection(client, argv[2], "items");
	check_success(mongoc_client_command_simple(
		client, "admin", BCON_NEW("ping", BCON_INT32(1)), NULL, NULL, &error));

	count = strtoll(argv[5], NULL, 10);
	done = run_job(argv[4], count, strtoll(argv[6], NULL, 10));
	if (done != count)
		errx(EXIT_FAILURE, "%" PRId64 " documents, not %" PRId64, done, count);
	printf("%f\n", (double) timed_microseconds / 1e6);
	mongoc_cleanup();
	return EXIT_SUCCESS;
}
