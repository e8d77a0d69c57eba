"""Flink CDC and Debezium, each with its JDBC sink. These cases need Java and Maven."""
