\i sql/setup.psql
CALL mongo($${"insert": "products", "documents": [
    {"_id": {"$oid": "650000000000000000000001"}, "name": "anvil", "stock": 3, "tags": ["iron"],
     "maker": {"city": "Lyon"}, "createdAt": {"$date": "2024-05-01T12:00:00Z"}},
    {"_id": {"$oid": "650000000000000000000002"}, "name": "bell", "stock": null},
    {"_id": {"$oid": "650000000000000000000003"}, "name": "chain", "stock": 7.0, "tags": []}]}$$);
CREATE FOREIGN TABLE products (
    _id text, name text, gone integer, stock integer, tags text[], "maker.city" text,
    "createdAt" timestamptz
) SERVER mongo;
ALTER FOREIGN TABLE products DROP COLUMN gone;
TABLE products;

-- Only the referenced fields are fetched.
EXPLAIN (COSTS OFF) SELECT name, "maker.city" FROM products;
SELECT name, "maker.city" FROM products;
SELECT p, tableoid::regclass FROM products p WHERE length(name) = 4;
SELECT 1 AS one FROM products;

-- Many cursor batches, a rescan, and a scan that stops early.
SELECT json_build_object('insert', 'numbers', 'documents', json_agg(json_build_object('_id', n)))
    AS command FROM generate_series(1, 5000) n \gset
CALL mongo(:'command');
CREATE FOREIGN TABLE numbers (_id integer) SERVER mongo;
SELECT count(DISTINCT _id), sum(_id + 0) FROM numbers;
SELECT n, (SELECT count(*) FROM numbers WHERE _id % n = 0) FROM generate_series(1, 3) n;
BEGIN;
DECLARE unfinished CURSOR FOR TABLE numbers;
FETCH 2 FROM unfinished;
COMMIT;

-- The options "filter" and "pipeline"
CREATE FOREIGN TABLE stocked (name text) SERVER mongo
    OPTIONS (collection 'products', filter '{"stock": {"$gt": 0}}');
TABLE stocked;
CREATE FOREIGN TABLE parities (_id integer, n integer) SERVER mongo OPTIONS (collection 'numbers',
    pipeline '[{"$group": {"_id": {"$mod": ["$_id", 2]}, "n": {"$sum": 1}}}]');
SELECT * FROM parities ORDER BY 1;

-- A collection pattern
CALL mongo('{"insert": "log_a", "documents": [{"_id": 1}, {"_id": 2}]}');
CALL mongo('{"insert": "log_b", "documents": [{"_id": 1}]}');
CREATE FOREIGN TABLE logs (_id integer, origin text OPTIONS (metadata 'collection_name'))
    SERVER mongo OPTIONS (collection 'log_.*');
TABLE logs;
ALTER FOREIGN TABLE logs OPTIONS (SET collection 'log[0-9]');
TABLE logs;

-- Errors
CREATE FOREIGN TABLE prodcts (name text) SERVER mongo;
TABLE prodcts;
CREATE FOREIGN TABLE folded (name text, createdAt timestamptz) SERVER mongo
    OPTIONS (collection 'products');
SELECT createdAt FROM folded;
SELECT name FROM folded WHERE createdAt IS NOT NULL;
CREATE FOREIGN TABLE type_mismatch (name integer) SERVER mongo OPTIONS (collection 'products');
TABLE type_mismatch;
