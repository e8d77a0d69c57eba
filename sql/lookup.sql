\i sql/setup.psql
\pset format unaligned
SELECT json_build_object('insert', 'items', 'documents', json_agg(json_build_object(
    '_id', n, 'shelf', n / 10, 'slot', n % 10, 'name', 'item' || n)))
    AS command FROM generate_series(1, 20000) n \gset
CALL mongo(:'command');
CALL mongo('{"createIndexes": "items", "indexes": [{"key": {"shelf": 1, "slot": 1}, "name": "place"}]}');
CREATE FOREIGN TABLE items (_id integer, shelf integer, slot integer, name text) SERVER mongo;
CREATE TABLE lookup_keys (id bigint, slot integer);
INSERT INTO lookup_keys VALUES (3, 1), (3, 2), (NULL, 3), (-1, 4), (25, NULL);
ANALYZE lookup_keys;

-- EXPLAIN formats the local filter differently in each PostgreSQL version.
CREATE FUNCTION explain_query(query text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    line text;
BEGIN
    FOR line IN EXECUTE 'EXPLAIN (COSTS OFF) ' || query LOOP
        CONTINUE WHEN line ~ 'Filter:|Database:';
        RETURN NEXT line;
    END LOOP;
END $$;

-- Each type of join is a lookup, with no ANALYZE of the foreign table.
SELECT explain_query('SELECT id, name FROM lookup_keys JOIN items ON _id = id WHERE shelf < 2');
SELECT id, name FROM lookup_keys JOIN items ON _id = id WHERE shelf < 2;
SELECT explain_query('SELECT id, name FROM lookup_keys w LEFT JOIN items i ON (shelf, i.slot) = (id, w.slot)');
SELECT id, name FROM lookup_keys w LEFT JOIN items i ON (shelf, i.slot) = (id, w.slot);
SELECT explain_query('SELECT name FROM items WHERE _id IN (SELECT id FROM lookup_keys)');
SELECT name FROM items WHERE _id IN (SELECT id FROM lookup_keys) ORDER BY 1;
SELECT explain_query('SELECT id FROM lookup_keys WHERE NOT EXISTS (SELECT FROM items WHERE _id = id)');
SELECT id FROM lookup_keys WHERE NOT EXISTS (SELECT FROM items WHERE _id = id);
SELECT id FROM lookup_keys w WHERE EXISTS (SELECT FROM items i WHERE shelf = id AND i.slot > w.slot + 7);

-- Two foreign tables, and a chain of outer joins
SELECT explain_query('SELECT b.name FROM items a JOIN items b ON b._id = a.shelf WHERE a._id IN (50, 70)');
SELECT b.name FROM items a JOIN items b ON b._id = a.shelf WHERE a._id IN (50, 70);
SELECT id, a.name, b.name, b.found FROM lookup_keys LEFT JOIN items a ON a._id = id
    LEFT JOIN (SELECT *, true AS found FROM items) b ON b._id = a.slot + 100;

-- Rescans of the join, and of a plain lookup
SELECT k, (SELECT string_agg(name, ',') FROM lookup_keys JOIN items ON _id = id + k WHERE shelf <> k)
    FROM generate_series(0, 2) k;
SELECT id, name FROM lookup_keys, LATERAL (SELECT name FROM items WHERE shelf = id LIMIT 1) first;

-- Row locks, and a local table updated from lookups
SELECT id, name FROM lookup_keys JOIN items ON _id = id FOR UPDATE OF lookup_keys;
UPDATE lookup_keys SET slot = items.slot FROM items WHERE _id = id RETURNING id, lookup_keys.slot;

-- With a collection pattern, each row keeps its collection name through batching and the cache.
CALL mongo('{"insert": "more_items", "documents": [{"_id": 25}]}');
CREATE FOREIGN TABLE all_items (_id integer, origin text OPTIONS (metadata 'collection_name'))
    SERVER mongo OPTIONS (collection '.*items', lookup_cache 'partial');
SELECT id, origin FROM lookup_keys JOIN all_items ON _id = id ORDER BY 1, 2;
SELECT id, origin FROM lookup_keys JOIN all_items ON _id = id ORDER BY 1, 2;
SELECT origin FROM all_items WHERE _id = 25;
SELECT origin FROM all_items WHERE _id = 25;
SELECT foreign_table, keys, rows, hits, misses FROM mongo_cdc.lookup_cache;
SELECT mongo_cdc.clear_lookup_cache('all_items');
SELECT keys, rows, bytes FROM mongo_cdc.lookup_cache;
