\i sql/setup.psql
\set SHOW_CONTEXT never
CALL mongo('{"insert": "items", "documents": [{"_id": 1, "a": 1, "b": 2, "c": 3}]}');

-- Flink's option names, any letter case and extra spaces
CREATE FOREIGN TABLE items (_id integer, document jsonb OPTIONS ("METADATA" ' Document ')) SERVER mongo
    OPTIONS ("lookup.cache" 'PARTIAL', "Lookup.Partial-Cache.Max-Rows" ' 10 ', updatable 'On',
             "lookup.partial-cache.expire-after-write" '1.5 Minutes', "sink.retry.interval" '250',
             "sink.delivery-guarantee" 'AT_LEAST_ONCE', "scan.startup.mode" 'latest offset');
TABLE items;

-- A list is separated by commas, or is a JSON array
ALTER FOREIGN TABLE items OPTIONS (exclude_fields ' a , b, ');
TABLE items;
ALTER FOREIGN TABLE items OPTIONS (SET exclude_fields '["a", "c"]');
TABLE items;
ALTER FOREIGN TABLE items OPTIONS (SET exclude_fields '[]');
TABLE items;

-- Invalid option names
ALTER FOREIGN TABLE items OPTIONS (colection 'items');
ALTER FOREIGN TABLE items OPTIONS (max_retries '1');
ALTER FOREIGN TABLE items OPTIONS (uri 'mongodb://localhost');
ALTER FOREIGN TABLE items OPTIONS (lookup_cache 'none');
ALTER FOREIGN TABLE items ALTER _id OPTIONS (feild 'a');
ALTER SERVER mongo OPTIONS (host 'localhost');
ALTER FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://localhost');

-- Invalid option values
ALTER FOREIGN TABLE items OPTIONS (SET updatable 'maybe');
ALTER FOREIGN TABLE items OPTIONS (batch_size '0');
ALTER FOREIGN TABLE items OPTIONS (batch_size '1.5');
ALTER FOREIGN TABLE items OPTIONS (batch_size '99999999999999999999');
ALTER FOREIGN TABLE items OPTIONS (lookup_retry_interval '1 fortnight');
ALTER FOREIGN TABLE items OPTIONS (lookup_retry_interval '25d');
ALTER FOREIGN TABLE items OPTIONS (lookup_retry_interval 'NaN');
ALTER FOREIGN TABLE items OPTIONS (mode 'mirrored');
ALTER FOREIGN TABLE items OPTIONS (filter '{a: 1}');
ALTER FOREIGN TABLE items OPTIONS (pipeline '{"$match": {}}');
ALTER FOREIGN TABLE items OPTIONS (database 'my store');
ALTER FOREIGN TABLE items OPTIONS (collection '');

-- Options that only Flink needs
CREATE FOREIGN TABLE ported () SERVER mongo
    OPTIONS (connector 'mongodb-cdc', "scan.incremental.snapshot.backfill.skip" 'true',
             "scan.flatten-nested-columns.enabled" 'true');

-- Names and patterns
CALL mongo('{"insert": "log.v1", "documents": [{"_id": 1}]}');
CALL mongo('{"insert": "logXv1", "documents": [{"_id": 1}]}');
CALL mongo('{"insert": "Log(2)", "documents": [{"_id": 1}]}');
CREATE FOREIGN TABLE names (name text OPTIONS (metadata 'collection_name')) SERVER mongo
    OPTIONS (collection '.*');
CREATE FUNCTION matched(typed text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER FOREIGN TABLE names OPTIONS (SET collection %L)', typed);
    RETURN (SELECT string_agg(name, ' ' ORDER BY name COLLATE "C") FROM names);
END $$;
SELECT typed, matched(typed) FROM unnest(ARRAY[
    '.*', 'log.v1', 'log.v1|items', 'log\.v[0-9]', 'og.*', '(?i)LOG.*', 'Log\(2\)',
    'mongo_cdc_regress.items', 'mongo_cdc_regress\.log.*']) typed;
\set SHOW_CONTEXT errors
ALTER FOREIGN TABLE names OPTIONS (SET collection '*');
ALTER FOREIGN TABLE names OPTIONS (SET collection 'log)|(x');
\set SHOW_CONTEXT never

-- Connection strings and hosts.  CREATE SERVER opens no connection.
CREATE SERVER a FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (hosts 'db1.invalid:27017, db2.invalid,');
CREATE SERVER b FOREIGN DATA WRAPPER mongo_cdc_fdw
    OPTIONS (scheme 'MongoDB+SRV', hosts 'cluster.example.invalid', connection_options 'authSource=admin\&appName=a@b');
CREATE SERVER c FOREIGN DATA WRAPPER mongo_cdc_fdw
    OPTIONS (uri ' mongodb+srv://cluster.example.invalid/?retryWrites=true&w=majority&appName=a@b&maxPoolSize=5 ');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw;
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://db.invalid', hosts 'db.invalid');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (hosts 'mongodb://db.invalid');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw
    OPTIONS (uri 'mongodb+srv://app:p@ss/w?rd=@cluster.example.invalid/store?retryWrites=true');
-- These messages come from the driver, and differ between its versions.
\set VERBOSITY terse
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'db.invalid:27017');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (scheme 'mongodb+srv', hosts 'cluster.example.invalid:27017');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (scheme 'mongodb+srv', hosts 'a.example.invalid,b.example.invalid');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://db.invalid/?tls=perhaps');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://db.invalid/?tsl=true');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://db.invalid/?loadBalanced=true');
CREATE SERVER d FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri 'mongodb://db.invalid/?authMechanism=SCRAM');
DO $$ BEGIN
    EXECUTE format('ALTER SERVER a OPTIONS (SET hosts %L)', repeat('db.invalid,', 10000));
END $$;
