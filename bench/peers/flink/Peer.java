import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

/** Runs SQL on an embedded Flink cluster. An argument is a statement or "SET name=value". */
void main(String[] arguments) throws Exception {
    var configuration = new Configuration();
    var statements = new ArrayList<String>();
    for (var argument : arguments) {
        if (argument.startsWith("SET ")) {
            var setting = argument.substring("SET ".length()).split("=", 2);
            configuration.setString(setting[0], setting[1]);
        } else {
            statements.add(argument);
        }
    }
    var environment = TableEnvironment.create(configuration);
    for (var statement : statements) {
        environment.executeSql(statement).await();
    }
}
