\i sql/setup.psql
\pset null (null)
\pset format unaligned
\pset fieldsep ' | '
\pset tuples_only on
-- Returns "value" as read into a column of "type", with the content of "extra", or else the type mismatch.
CREATE FUNCTION read_as(value json, type text, options text DEFAULT '') RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    column_text text;
    extra_value jsonb;
    detail text;
BEGIN
    CALL mongo(json_build_object('update', 'one', 'updates', json_build_array(json_build_object(
        'q', '{"_id": 1}'::json, 'u', json_build_object('v', value), 'upsert', true))));
    EXECUTE format('CREATE FOREIGN TABLE one (_id int, v %s %s) SERVER mongo', type, options);
    EXECUTE 'SELECT coalesce(v::text, ''NULL'') FROM one' INTO column_text;
    ALTER FOREIGN TABLE one ADD extra jsonb OPTIONS (metadata 'extra');
    EXECUTE 'SELECT extra FROM one' INTO extra_value;
    DROP FOREIGN TABLE one;
    RETURN concat_ws(' + ', column_text, extra_value);
EXCEPTION WHEN data_exception THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    RETURN concat('rejected: ', substring(SQLERRM FROM 'BSON (.*) of the'), '. ',
                  substring(detail FROM '(.*)The value for'));
END $$;

-- Numbers convert to any type that can store them exactly, and are never rounded.
SELECT v, read_as(v::json, t) FROM (VALUES
    ('32767', 'smallint'), ('32768', 'smallint'), ('-2147483648', 'integer'), ('2147483648', 'integer'),
    ('9223372036854775807', 'bigint'), ('9007199254740993', 'bigint'), ('5.0', 'bigint'), ('5.5', 'bigint'),
    ('9.223372036854775808e18', 'bigint'), ('{"$numberDouble": "9223372036854775808"}', 'bigint'),
    ('{"$numberDouble": "NaN"}', 'bigint'), ('{"$numberDecimal": "1.20E+3"}', 'integer'),
    ('"5"', 'integer'), ('true', 'integer'), ('null', 'integer'), ('{"$undefined": true}', 'integer'),
    ('0.1', 'float8'), ('-0.0', 'float8'), ('9007199254740992', 'float8'), ('9007199254740993', 'float8'),
    ('{"$numberDouble": "-Infinity"}', 'float8'), ('{"$numberDouble": "NaN"}', 'float8'),
    ('{"$numberDecimal": "19.99"}', 'float8'), ('{"$numberDecimal": "0.12345678901234567890"}', 'float8'),
    ('0.1', 'real'), ('0.123456789', 'real'), ('1e300', 'real'),
    ('0.1', 'numeric'), ('1e22', 'numeric'), ('{"$numberDecimal": "1.50"}', 'numeric'),
    ('{"$numberDecimal": "1234567890123456789012345678901234"}', 'numeric'),
    ('{"$numberDecimal": "NaN"}', 'numeric'), ('{"$numberDouble": "Infinity"}', 'numeric'),
    ('1.5', 'numeric(4,2)'), ('1.555', 'numeric(4,2)'), ('100', 'numeric(4,2)'), ('1200', 'numeric(2,-2)'),
    ('1', 'money'), ('true', 'boolean'), ('1', 'boolean')) c (v, t);
SELECT read_as('{"$numberDecimal": "1E+6000"}', 'numeric')::numeric = 1e6000,
       read_as('{"$numberDecimal": "-1E-6176"}', 'numeric')::numeric = -1e-6176;

-- Dates and times
SELECT v, read_as(v::json, t) FROM (VALUES
    ('{"$date": "2024-05-01T12:30:00.250Z"}', 'timestamptz'), ('{"$date": "2024-05-01T12:30:00.250Z"}', 'timestamp'),
    ('{"$date": "2024-05-01T12:30:00.250Z"}', 'timestamp(0)'), ('{"$date": "2024-05-01T12:30:00.250Z"}', 'date'),
    ('{"$date": "2024-05-01T00:00:00Z"}', 'date'), ('{"$date": "1970-01-01T12:30:00Z"}', 'time'),
    ('{"$date": {"$numberLong": "-1"}}', 'timestamptz'), ('{"$date": {"$numberLong": "-1"}}', 'date'),
    ('{"$date": {"$numberLong": "-1"}}', 'timetz'),
    ('{"$date": {"$numberLong": "-62167219200000"}}', 'timestamptz'),
    ('{"$date": {"$numberLong": "568971820800000"}}', 'timestamptz'),
    ('{"$date": {"$numberLong": "9223372036854775807"}}', 'timestamptz'),
    ('{"$date": {"$numberLong": "-9223372036854775808"}}', 'timestamptz'),
    ('{"$timestamp": {"t": 1714566600, "i": 7}}', 'timestamptz'), ('"2024-05-01"', 'date')) c (v, t);

-- Any value can be read as text or as JSON.
SELECT read_as(v::json, 'text'), read_as(v::json, 'jsonb'), read_as(v::json, 'json') FROM (VALUES
    ('"é\"\n"'), ('5'), ('1.0'), ('1e30'), ('{"$numberLong": "9007199254740993"}'), ('{"$numberDouble": "NaN"}'),
    ('{"$numberDecimal": "1.50"}'), ('false'), ('null'), ('{"$undefined": true}'),
    ('{"$oid": "65a000000000000000000001"}'), ('{"$date": "2024-05-01T12:30:00.250Z"}'),
    ('{"$timestamp": {"t": 1, "i": 2}}'), ('{"$symbol": "s"}'), ('{"$code": "f()"}'),
    ('{"$code": "f()", "$scope": {"a": 1}}'), ('{"$regularExpression": {"pattern": "^a", "options": "i"}}'),
    ('{"$uuid": "00112233-4455-6677-8899-aabbccddeeff"}'),
    ('{"$binary": {"base64": "ABEiM0RVZneImaq7zN3u/w==", "subType": "05"}}'),
    ('{"$binary": {"base64": "AQI=", "subType": "00"}}'), ('{"$minKey": 1}'), ('{"$maxKey": 1}'),
    ('{"$dbPointer": {"$ref": "users", "$id": {"$oid": "65a000000000000000000001"}}}'),
    ('{"b": [1, null, {"y": {"$numberDouble": "-Infinity"}}], "a": {}}')) c (v);

-- Other types that store strings or bytes
CREATE TYPE mood AS ENUM ('calm', 'wild');
CREATE DOMAIN positive AS integer NOT NULL CHECK (VALUE > 0);
SELECT v, read_as(v::json, t) FROM (VALUES
    ('"été"', 'varchar(3)'), ('"été "', 'varchar(3)'), ('"a"', 'name'), (to_json(repeat('n', 64))::text, 'name'),
    ('"ab"', '"char"'), ('"a␛00b"', 'text'), ('{"t\u00e9": "␛00"}', 'jsonb'), ('"␛E2␛90␛9B00"', 'jsonb'),
    ('"wild"', 'mood'), ('"Wild"', 'mood'), ('"10.0.0.1"', 'inet'), ('"ten"', 'inet'), ('"1 day"', 'interval'),
    ('{"$uuid": "00112233-4455-6677-8899-aabbccddeeff"}', 'uuid'), ('"00112233445566778899AABBCCDDEEFF"', 'uuid'),
    ('{"$binary": {"base64": "ABEiM0RVZneImaq7zN3u/w==", "subType": "03"}}', 'uuid'),
    ('{"$binary": {"base64": "AQI=", "subType": "00"}}', 'bytea'),
    ('{"$binary": {"base64": "AQI=", "subType": "80"}}', 'bytea'), ('"ab"', 'bytea'),
    ('1', 'positive'), ('0', 'positive'), ('null', 'positive'), ('[1, 0]', 'positive[]')) c (v, t);

-- "extra" stores the exact value if its BSON type is not the expected bson_type.
SELECT v, read_as(v::json, 'text', 'OPTIONS (bson_type ''objectId'')') FROM (VALUES
    ('{"$oid": "65a000000000000000000001"}'), ('"65a000000000000000000001"'), ('7')) c (v);

-- Arrays and composites
CREATE TYPE entry AS (sku text, qty integer, tags text[]);
CREATE TYPE basket AS ("ownerId" text, lines entry[]);
CREATE TYPE reference AS ("$ref" text, "$id" text);
SELECT v, read_as(v::json, t) FROM (VALUES
    ('[]', 'int[]'), ('[1, null, 2.0]', 'int[]'), ('[1, "x"]', 'int[]'), ('1', 'int[]'), ('[1]', 'int'),
    ('[[1, 2], [3, 4]]', 'int[]'), ('[[1, 2], [3]]', 'int[]'), ('[[]]', 'int[]'), ('[[1], [2]]', 'jsonb[]'),
    ('[["a"], "b"]', 'text[]'), ('[[[[[[[1]]]]]]]', 'int[]'),
    ('{"qty": 2, "sku": "a"}', 'entry'), ('{}', 'entry'), ('{"sku": "a", "note": 1}', 'entry'), ('[1]', 'entry'),
    ('{"ownerId": "o", "lines": [{"sku": "a", "tags": ["x"]}, null]}', 'basket'),
    ('{"lines": [{"qty": 1}, {"qty": "two"}]}', 'basket'),
    ('{"$ref": "users", "$id": 5}', 'reference'),
    ('{"$dbPointer": {"$ref": "users", "$id": {"$oid": "65a000000000000000000001"}}}', 'reference')) c (v, t);
SELECT read_as('{"Sku": "a"}', 'entry');

-- Paths
SELECT f, read_as('{"a": {"b": 1, "c": 2}, "list": [{"n": 3}, {"n": 4}], "0": 5}', 'int',
                  format('OPTIONS (field %L)', f))
FROM unnest('{v.a.b, v.list.1.n, v.list.2.n, v.list.n, v.0, v.a.b.c, v.missing}'::text[]) f;

\pset format aligned
\pset tuples_only off
-- Metadata, type mismatches and excluded fields
CALL mongo($${"insert": "items", "documents": [
    {"_id": 1, "qty": 2, "name": "bolt", "maker": {"city": "Lyon"}},
    {"_id": 2, "qty": "many", "name": "a␛00b", "maker": {"city": "Nice", "pin": 1}, "other": null}]}$$);
CREATE FOREIGN TABLE with_metadata (
    db name OPTIONS (metadata 'database_name'), coll text OPTIONS (metadata 'collection_name'),
    op_ts timestamptz OPTIONS (metadata 'op_ts'), ts_ms bigint OPTIONS (metadata 'ts_ms'),
    kind text OPTIONS (metadata 'row_kind'), doc jsonb OPTIONS (metadata 'document')
) SERVER mongo OPTIONS (collection 'items', exclude_fields 'name, maker.pin');
TABLE with_metadata;
CREATE FOREIGN TABLE items (_id integer, qty integer, name text, "maker.city" text) SERVER mongo;
SELECT qty FROM items;
SELECT name FROM items;
ALTER FOREIGN TABLE items ADD extra jsonb OPTIONS (metadata 'extra');
TABLE items;
SELECT extra FROM items;
ALTER FOREIGN TABLE items OPTIONS (exclude_fields '["maker.pin", "name"]');
TABLE items;
ALTER FOREIGN TABLE items OPTIONS (SET exclude_fields '_id');
ALTER FOREIGN TABLE items ALTER qty OPTIONS (field 'a..b');
ALTER FOREIGN TABLE items ALTER qty OPTIONS (bson_type 'int33');

-- plain()
SELECT jsonb_pretty(mongo_cdc.plain($${"id": {"$oid": "65a000000000000000000001"},
    "at": [{"$date": "2024-05-01T12:30:00.250Z"}, {"$date": {"$numberLong": "-1"}}],
    "price": {"amount": {"$numberDecimal": "1.50"}}, "nan": {"$numberDouble": "NaN"},
    "bytes": {"$binary": {"base64": "AQI=", "subType": "00"}}, "min": {"$minKey": 1},
    "uuid": {"$binary": {"base64": "ABEiM0RVZneImaq7zN3u/w==", "subType": "04"}}, "bad": {"$oid": 1}}$$));
SELECT mongo_cdc.plain('{"$numberLong": "5"}')::bigint, mongo_cdc.plain('"text"');
