\i sql/setup.psql
CREATE PROCEDURE insert_documents(collection text, documents json) LANGUAGE sql AS $$
    CALL mongo(json_build_object('insert', collection, 'documents', documents))
$$;
CREATE FUNCTION inferred(collection text, options jsonb DEFAULT '{}')
RETURNS TABLE (name text, type text, field text, bson_type text) LANGUAGE sql AS $$
    SELECT column_name, data_type, field, bson_type
    FROM mongo_cdc.describe('mongo', 'mongo_cdc_regress', collection, options)
$$;

-- Each BSON type maps to a column type.  Null and [] produce no column.
CALL insert_documents('every', '[{"_id": {"$oid": "65a000000000000000000001"},
  "int": 1, "long": {"$numberLong": "5"}, "double": 1.5, "decimal": {"$numberDecimal": "1.50"},
  "string": "s", "symbol": {"$symbol": "s"}, "code": {"$code": "f()"},
  "regex": {"$regularExpression": {"pattern": "a", "options": "i"}},
  "ref": {"$oid": "65a000000000000000000002"}, "bool": true,
  "date": {"$date": "2024-05-01T12:00:00Z"}, "stamp": {"$timestamp": {"t": 1, "i": 0}},
  "bytes": {"$binary": {"base64": "AQI=", "subType": "00"}},
  "uuid": {"$uuid": "00112233-4455-6677-8899-aabbccddeeff"},
  "object": {"a": 1}, "min": {"$minKey": 1}, "ints": [1, null], "numbers": [1, 2.5],
  "refs": [{"$oid": "65a000000000000000000002"}], "mixed": [1, "a"], "objects": [{"a": 1}],
  "nested": [[1]], "nothing": null, "empty": []}]');
SELECT * FROM mongo_cdc.describe('mongo', :'db', 'every');
SELECT * FROM inferred('every', '{"scan.primitive-as-string": true}');

-- Numbers are widened, a type family with 90% of the values wins, and other mixes are text or jsonb.
SELECT json_agg(json_build_object('_id', n,
    'with_double', CASE n WHEN 1 THEN '0.5' ELSE '1' END::json,
    'large', CASE n WHEN 1 THEN '0.5' ELSE '9007199254740993' END::json,
    'with_decimal', CASE n WHEN 1 THEN '{"$numberDecimal": "1"}' ELSE '0.5' END::json,
    'stray', CASE WHEN n <= 2 THEN '"none"' ELSE '1' END::json,
    'scalars', CASE WHEN n <= 3 THEN '"none"' ELSE '1' END::json,
    'shapes', (ARRAY['[{"a": 1}]', '{"a": 2}', '3'])[n % 3 + 1]::json,
    'rare', CASE n WHEN 20 THEN '{"$date": "2024-05-01T12:00:00Z"}' END::json,
    'list', CASE n WHEN 20 THEN '["a"]' ELSE '[]' END::json))
  AS documents FROM generate_series(1, 20) n \gset
CALL insert_documents('mixes', :'documents');
SELECT column_name, data_type, bson_type, types FROM mongo_cdc.describe('mongo', :'db', 'mixes');

-- The _id column can store every sampled _id, or any _id if the collection is empty.
CALL insert_documents('key_double', '[{"_id": 1}, {"_id": 2.5}]');
CALL insert_documents('key_whole', '[{"_id": 1}, {"_id": 2.0}]');
CALL insert_documents('key_decimal', '[{"_id": {"$numberDecimal": "0.5"}}, {"_id": {"$numberDecimal": "0.1"}}]');
CALL insert_documents('key_mixed', '[{"_id": 1}, {"_id": "1"}]');
CALL insert_documents('key_date', '[{"_id": {"$date": "2024-05-01T12:00:00Z"}}]');
CALL insert_documents('key_far_date', '[{"_id": {"$date": {"$numberLong": "9223372036854775807"}}}]');
CALL insert_documents('key_uuid', '[{"_id": {"$uuid": "00112233-4455-6677-8899-aabbccddeeff"}}]');
CALL insert_documents('key_object', '[{"_id": {"a": 1}}]');
CALL mongo('{"create": "key_none"}');
SELECT collection, i.type, bson_type
FROM mongo_cdc.collections('mongo', :'db'), inferred(collection, '{"scan.flatten-nested-columns.enable": true}') i
WHERE collection LIKE 'key%' AND name <> '_extra';

-- Similar, long, empty and reserved field names get distinct column names.
CALL insert_documents('names', json_build_array(json_build_object('_id', 1, 'qty', 1, 'Qty', 2,
    repeat('x', 63) || 'a', 3, repeat('x', 63) || 'b', 4, repeat('x', 53) || repeat('é', 6), 5,
    '', 6, 'xmin', 7, '_extra', 8, 'a', json_build_object('b', 9), 'select', 10, 'it''s "x"', 11,
    'createdAt', 12, 'created_at', 13, 'HTTPStatus', 14, 'address line 2', 15)));
SELECT name, field FROM inferred('names');
SELECT name, field FROM inferred('names', '{"column_names": "snake_case"}');

-- Maps, DBRefs and GeoJSON objects are not flattened.
SELECT json_agg(json_build_object('_id', n,
    'maker', json_build_object('name', 'm', 'address', json_build_object('zip', n)),
    'by_day', json_build_object('2024-05-01', 1), 'by_word', json_build_object('w' || n, 1),
    'owner', json_build_object('$ref', 'users', '$id', 1),
    'place', '{"type": "Point", "coordinates": [1, 2]}'::json, 'bare', '{}'::json))
  AS documents FROM generate_series(1, 20) n \gset
CALL insert_documents('deep', :'documents');
SELECT * FROM inferred('deep', '{"scan.flatten.nested-documents.enabled": true}');
SELECT name FROM inferred('deep', '{"scan_flatten_nested_columns_enabled": true,
    "exclude_fields": "maker.address, by_day, by_word, owner, place, bare"}');

-- With max_columns, the most frequent fields get the columns.
CALL insert_documents('sparse', '[{"_id": 1, "rare": 1, "common": 1}, {"_id": 2, "common": 2, "kind": "b"}]');
SELECT name FROM inferred('sparse', '{"max_columns": 2}');
SELECT name FROM inferred('sparse', '{"filter": {"kind": "b"}}');
SELECT * FROM inferred('sparse', '{"pipeline": [{"$group": {"_id": "$kind", "n": {"$sum": 1}}}]}');
SELECT name, type FROM inferred('sparse', '{"max_columns": 1, "metadata.list": "ts_ms, OP_TS, row-kind"}');
SELECT * FROM inferred('sparse', '{"metadata_list": "op_time"}');
SELECT name FROM inferred('sparse|key_whole');

-- A sample of a large collection includes the newest documents and the lowest and highest _id.
SELECT json_agg(CASE n WHEN 1 THEN '{"_id": 0.5}' WHEN 3000 THEN '{"_id": 3000, "new": 1}'
    ELSE json_build_object('_id', n, 'f' || n, 1) END) AS documents FROM generate_series(1, 3000) n \gset
CALL insert_documents('large', :'documents');
SELECT name, type FROM inferred('large', '{"max_fetch_records": 8}') WHERE name !~ '^f';
SELECT count(*) BETWEEN 4 AND 6 FROM inferred('large', '{"max_fetch_records": 8}') WHERE name ~ '^f';
SELECT name FROM inferred('large', '{"max_fetch_records": 1}');

SELECT * FROM inferred('sparce');
SELECT * FROM inferred('none.*');

-- IMPORT FOREIGN SCHEMA
CALL mongo('{"dropDatabase": 1}');
CALL insert_documents('orders', '[{"_id": 1, "total": 5, "secret": "s", "ref": {"$oid": "65a000000000000000000002"}}]');
CALL insert_documents('orderItems', '[{"_id": 1, "Qty": 2, "xmin": 3, "": 4}]');
CALL insert_documents('log.v1', '[{"_id": "it''s"}]');
CALL insert_documents(repeat('c', 63) || '1', '[{"_id": 1}]');
CALL insert_documents(repeat('c', 63) || '2', '[{"_id": 2}]');
CALL mongo('{"create": "totals", "viewOn": "orders", "pipeline": [{"$project": {"total": 1}}]}');
SELECT collection, type FROM mongo_cdc.collections('mongo') WHERE database = :'db';
CREATE VIEW imported AS
    SELECT relname, ftoptions FROM pg_foreign_table JOIN pg_class c ON c.oid = ftrelid ORDER BY 1;

BEGIN;
IMPORT FOREIGN SCHEMA :db FROM SERVER mongo INTO public;
TABLE imported;
SELECT attname, atttypid::regtype, attfdwoptions FROM pg_attribute
WHERE attrelid = 'orders'::regclass AND attnum > 0 ORDER BY attnum;
TABLE "orderItems";
TABLE "log.v1";
TABLE totals;
ROLLBACK;

BEGIN;
IMPORT FOREIGN SCHEMA :db LIMIT TO (orderItems, orders) FROM SERVER mongo INTO public
    OPTIONS (primary_key '_id', exclude_fields 'secret', column_names 'snake_case', "lookup.cache" 'PARTIAL');
TABLE imported;
TABLE orders;
ROLLBACK;

BEGIN;
IMPORT FOREIGN SCHEMA :db EXCEPT (orders, missing) FROM SERVER mongo INTO public
    OPTIONS (exclude_collections 'c+., totals');
SELECT relname FROM imported;
ROLLBACK;

IMPORT FOREIGN SCHEMA :db LIMIT TO (ordres) FROM SERVER mongo INTO public;
IMPORT FOREIGN SCHEMA :db LIMIT TO (ccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc)
    FROM SERVER mongo INTO public;
IMPORT FOREIGN SCHEMA :db LIMIT TO (orders) FROM SERVER mongo INTO public OPTIONS (primary_key 'code');
IMPORT FOREIGN SCHEMA mongo_cdc_regress_none FROM SERVER mongo INTO public;

-- Both functions need USAGE on the server.
CREATE ROLE regress_unprivileged;
SET ROLE regress_unprivileged;
SELECT * FROM mongo_cdc.collections('mongo');
SELECT * FROM mongo_cdc.describe('mongo', :'db', 'orders');
RESET ROLE;
DROP ROLE regress_unprivileged;
