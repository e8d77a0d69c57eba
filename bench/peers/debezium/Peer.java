import io.debezium.connector.jdbc.JdbcSinkConnectorTask;
import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.source.SourceRecord;
import org.bson.BsonDocument;
import org.bson.BsonValue;

/*
 * Passes the records of Debezium's MongoDB connector to its JDBC sink, with no broker.
 *
 * The sink cannot store the nested structs of ExtractNewDocumentState, so createRow() replaces
 * that transform. Each argument is source.NAME=VALUE, sink.NAME=VALUE or column.NAME=TYPE.
 */

final Schema keySchema = SchemaBuilder.struct().field("_id", Schema.STRING_SCHEMA).build();
Schema rowSchema;
long offset;

Map<String, String> selectSettings(String[] arguments, String prefix) {
    var settings = new LinkedHashMap<String, String>();
    for (var argument : arguments) {
        if (argument.startsWith(prefix)) {
            var setting = argument.substring(prefix.length()).split("=", 2);
            settings.put(setting[0], setting[1]);
        }
    }
    return settings;
}

Object convertValue(BsonValue value, Schema.Type type) {
    if (type == Schema.Type.INT64) {
        return value.asNumber().longValue();
    }
    return switch (value.getBsonType()) {
        case BOOLEAN -> value.asBoolean().getValue();
        case DOUBLE -> value.asDouble().getValue();
        case STRING -> value.asString().getValue();
        case OBJECT_ID -> value.asObjectId().getValue().toHexString();
        case DECIMAL128 -> value.asDecimal128().getValue().toString();
        case DATE_TIME -> Instant.ofEpochMilli(value.asDateTime().getValue()).toString();
        default -> {
            var json = new BsonDocument("v", value).toJson();
            yield json.substring("{\"v\": ".length(), json.length() - 1);
        }
    };
}

Struct createRow(String json) {
    var document = BsonDocument.parse(json);
    var row = new Struct(rowSchema);
    for (var field : rowSchema.fields()) {
        if (document.get(field.name()) instanceof BsonValue value && !value.isNull()) {
            row.put(field, convertValue(value, field.schema().type()));
        }
    }
    return row;
}

/** A record with no document is a delete, or an update of a document that no longer exists. */
SinkRecord convertRecord(SourceRecord record) {
    var id = BsonDocument.parse("{v: " + ((Struct) record.key()).getString("id") + "}").get("v");
    var key = new Struct(keySchema).put("_id", convertValue(id, Schema.Type.STRING));
    var json = ((Struct) record.value()).getString("after");
    return json == null
            ? new SinkRecord("rows", 0, keySchema, key, null, null, offset++)
            : new SinkRecord("rows", 0, keySchema, key, rowSchema, createRow(json), offset++);
}

void exitOnError(String message, Throwable error) {
    new RuntimeException(message, error).printStackTrace();
    System.exit(1);
}

void main(String[] arguments) {
    var builder = SchemaBuilder.struct();
    selectSettings(arguments, "column.").forEach((name, type) ->
            builder.field(name, SchemaBuilder.type(Schema.Type.valueOf(type)).optional().build()));
    rowSchema = builder.build();

    var sink = new JdbcSinkConnectorTask();
    sink.start(selectSettings(arguments, "sink."));
    var properties = new Properties();
    properties.putAll(selectSettings(arguments, "source."));
    DebeziumEngine.CompletionCallback onExit = (_, message, error) -> exitOnError(message, error);
    var engine = DebeziumEngine.create(Connect.class).using(properties).using(onExit);
    engine.notifying((events, committer) -> {
        if (events.isEmpty()) {
            return;
        }
        sink.put(events.stream().map(ChangeEvent::value).map(this::convertRecord).toList());
        if (sink.getLastProcessingException() instanceof Throwable error) {
            exitOnError("the sink failed", error);
        }
        committer.markProcessed(events.getLast());
        committer.markBatchFinished();
    }).build().run();
}
