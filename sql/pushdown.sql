\i sql/setup.psql
\pset format unaligned
SELECT json_build_object('insert', 'items', 'documents', json_agg(json_build_object(
    '_id', json_build_object('$oid', lpad(to_hex(n), 24, '0')), 'n', n, 'kind', n % 3,
    'name', 'item' || n, 'price', json_build_object('$numberDecimal', n || '.50'),
    'at', json_build_object('$date', date '2024-01-01' + n), 'box', json_build_object('width', n))))
    AS command FROM generate_series(1, 300) n \gset
CALL mongo(:'command');
CALL mongo('{"createIndexes": "items", "indexes": [{"key": {"n": 1}, "name": "n"}]}');
CREATE FOREIGN TABLE items (
    _id text, n integer, kind integer, name text, price numeric, at timestamptz, "box.width" integer
) SERVER mongo;

-- Shows the commands that a query sends, then its rows.
CREATE FUNCTION trace_query(query text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    line text;
BEGIN
    FOR line IN EXECUTE 'EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) ' || query LOOP
        IF line ~ 'MongoDB (Command|Probe|Lookup)|Fallbacks' THEN
            RETURN NEXT regexp_replace(line, '^[ >-]*|, "projection": {[^}]*}| \(actual.*', '', 'g');
        END IF;
    END LOOP;
    RETURN QUERY EXECUTE format('SELECT result::text FROM (%s) result', query);
END $$;

-- Filters
SELECT trace_query($$SELECT n FROM items WHERE _id = '000000000000000000000007'$$);
SELECT trace_query($$SELECT n FROM items WHERE _id > '00000000000000000000012b'$$);
SELECT trace_query('SELECT n FROM items WHERE n IN (1, 2, NULL) AND NOT kind = 1');
SELECT trace_query('SELECT n FROM items WHERE "box.width" < 1.5 OR n IS NULL');
SELECT trace_query('SELECT n FROM items WHERE price >= 300.1');
SELECT trace_query($$SELECT n FROM items WHERE at < '2024-01-01'::date + interval '2 days'$$);
SELECT trace_query($$SELECT n FROM items WHERE name LIKE 'item30%'$$);
SELECT trace_query($$SELECT n FROM items WHERE name = '{"$ne": 1}' OR name = '$name'$$);
SELECT trace_query('SELECT n FROM items WHERE n < 5 AND n % 4 = 0');
SELECT trace_query($$SELECT n FROM items WHERE n = ANY ('{}')$$);

-- A prepared statement, executed until it gets a generic plan
PREPARE max_below(integer) AS SELECT max(n + 0) FROM items WHERE $1 = 0 OR n < 10 / $1;
EXECUTE max_below(1) \; EXECUTE max_below(2) \; EXECUTE max_below(3) \; EXECUTE max_below(4) \; EXECUTE max_below(5);
SET plan_cache_mode = force_generic_plan;
EXECUTE max_below(NULL) \; EXECUTE max_below(0) \; EXECUTE max_below(1);
SET mongo_cdc.pushdown = off;
EXPLAIN (COSTS OFF) EXECUTE max_below(1);
RESET mongo_cdc.pushdown;
RESET plan_cache_mode;

-- LIMIT, OFFSET and ORDER BY
SELECT trace_query('SELECT n FROM items LIMIT 2');
SELECT trace_query('SELECT n FROM items LIMIT 2 OFFSET 100');
SELECT trace_query('SELECT n FROM items OFFSET 299');
SELECT trace_query('SELECT n FROM items LIMIT 0 OFFSET 1');
SELECT trace_query('SELECT n FROM items WHERE kind = 2 LIMIT 1 OFFSET 1');
SELECT n FROM items LIMIT 1 OFFSET (SELECT -1);

-- Sorted scans and aggregates, with a cost setting that selects them even for this small collection
SET cpu_operator_cost = 1;
SELECT trace_query('SELECT n FROM items ORDER BY n DESC LIMIT 2');
SELECT count(*) FROM (SELECT FROM items ORDER BY kind FETCH FIRST 2 ROWS WITH TIES) tied;
SELECT k, n FROM generate_series(0, 2) k,
    LATERAL (SELECT n FROM items WHERE kind = k ORDER BY n LIMIT 1 OFFSET k) first;
SELECT trace_query('SELECT count(*) FROM items WHERE n > 100');
SELECT count(*), count(n), sum(n), min(name COLLATE "C") FROM items WHERE n > 1000;
\set totals 'SELECT kind, sum(price), avg(n), max(at) FROM items GROUP BY 1 HAVING kind > 0 ORDER BY 1'
SELECT line FROM trace_query(:'totals') line WHERE line !~ 'Command';
CALL mongo('{"insert": "items", "documents": [{"kind": 1.0, "price": 0.1}]}');
SELECT line FROM trace_query(:'totals') line WHERE line !~ 'Command';
CALL mongo($${"insert": "large", "documents": [
    {"whole": 9223372036854775807, "part": {"$numberDecimal": "1E+30"}},
    {"whole": 9223372036854775807, "part": {"$numberDecimal": "0.00001"}}]}$$);
CREATE FOREIGN TABLE large (whole bigint, part numeric) SERVER mongo;
SELECT (SELECT sum(whole) FROM large), (SELECT sum(part) FROM large);
RESET cpu_operator_cost;

-- The table's filter and pipeline options are applied before pushed-down clauses.
CREATE FOREIGN TABLE even (n integer) SERVER mongo
    OPTIONS (collection 'items', filter '{"n": {"$mod": [2, 0]}}');
SELECT trace_query('SELECT n FROM even WHERE n < 4');
CREATE FOREIGN TABLE kinds (_id integer, total integer) SERVER mongo
    OPTIONS (collection 'items', pipeline '[{"$group": {"_id": "$kind", "total": {"$sum": 1}}}]');
SELECT trace_query('SELECT total FROM kinds WHERE _id = 1');

-- An excluded field is NULL, whatever its value in MongoDB.
CREATE FOREIGN TABLE excluded_name (n integer, name text) SERVER mongo
    OPTIONS (collection 'items', exclude_fields 'name');
SELECT count(*), count(name) FROM excluded_name WHERE name IS NULL;

-- Only leakproof clauses are pushed below a security barrier or a row security policy.
CREATE ROLE regress_reader;
CREATE VIEW barrier_view WITH (security_barrier) AS SELECT n, price FROM items WHERE kind = 0;
CREATE TABLE secured (n integer, kind integer, price numeric);
CREATE FOREIGN TABLE secured_items () INHERITS (secured) SERVER mongo OPTIONS (collection 'items');
ALTER TABLE secured ENABLE ROW LEVEL SECURITY;
CREATE POLICY thirds ON secured USING (kind = 0);
GRANT SELECT ON barrier_view, secured TO regress_reader;
SET ROLE regress_reader;
SELECT trace_query('SELECT n FROM barrier_view WHERE n < 7 AND price > 4');

-- A view uses its owner's user mapping; a table uses the current user's.
SELECT count(*) FROM barrier_view;
SELECT n FROM secured;
RESET ROLE;
CREATE USER MAPPING FOR regress_reader SERVER mongo OPTIONS (password_required 'false');
SET ROLE regress_reader;
SELECT trace_query('SELECT n FROM secured WHERE n < 7 AND price > 4');
RESET ROLE;
DROP USER MAPPING FOR regress_reader SERVER mongo;
DROP OWNED BY regress_reader;
DROP ROLE regress_reader;

-- ANALYZE
CREATE FOREIGN TABLE all_collections (n integer) SERVER mongo OPTIONS (collection 'items|large');
ANALYZE items, even, kinds, all_collections;
SELECT relname, reltuples FROM pg_class
    WHERE relname IN ('items', 'even', 'kinds', 'all_collections') ORDER BY 1;
SELECT n_distinct FROM pg_stats WHERE tablename = 'items' AND attname = 'kind';
