// Asks a person in the group "operators" before a command destroys a database's contents.

@id("sql-destroy")
@approval("operators")
@reason("it drops, empties or rewrites a whole table or database")
@advice("Limit a delete or update with WHERE, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  [
    "psql", "mysql", "mariadb", "sqlite", "duckdb", "clickhouse", "clickhouse-client", "cockroach", "cqlsh", "sqlcmd", "sqlplus",
    "snowsql", "usql", "pgcli", "mycli", "litecli", "bq", "trino", "presto", "spark-sql", "hive", "beeline", "turso",
    "sqlite-utils", "influx"
  ].contains(context.tool) &&
  context.statements.containsAny([
    "drop table", "drop tables", "drop database", "drop schema", "drop keyspace", "drop column", "drop partition", "drop owned",
    "drop tablespace", "drop user", "drop role", "drop measurement", "drop materialized", "drop extension", "drop type",
    "drop domain", "drop sequence", "truncate", "delete without where", "update without where"
  ])
};

@id("database-destroy")
@approval("operators")
@reason("it drops or overwrites a database")
@advice("Work on a copy, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  ["dropdb", "dropuser", "pg_dropcluster", "pg_resetwal"].contains(context.tool) ||
  (context.tool == "pg_restore" && context.flags.containsAny(["-c", "--clean"])) ||
  (["mysqladmin", "mariadb-admin"].contains(context.tool) && context.text like "* drop *") ||
  (context.tool == "mongorestore" && context.flags.contains("--drop")) ||
  (context.tool == "sqlite-utils" && context.subcommand == "drop-table") ||
  (context.tool == "cypher-shell" && context.text like "*match (n) detach delete n*") ||
  (context.tool == "etcdctl" && context.args.contains("del") && context.flags.containsAny(["--prefix", "--from-key"])) ||
  (context.tool like "kafka-topics*" && context.flags.contains("--delete")) ||
  (context.tool == "rabbitmqctl" &&
   context.args.containsAny(["reset", "force_reset", "purge_queue", "delete_queue", "delete_vhost"])) ||
  (context.tool == "celery" && context.args.contains("purge")) ||
  (["nats", "rpk"].contains(context.tool) &&
   context.subcommands.containsAny(["stream rm", "stream del", "stream delete", "stream purge", "topic delete"])) ||
  (context.tool == "consul" && context.subcommands.contains("kv delete") && context.text like "*-recurse*") ||
  (context.tool == "vault" && context.subcommands.containsAny(["kv destroy", "kv metadata delete", "secrets disable"])) ||
  (context.tool == "influx" && context.args.contains("delete")) ||
  // Elasticsearch and OpenSearch, on their usual port.
  (context.tool == "curl" && context.text like "*:9200/*" && !(context.text like "*/_doc/*") &&
   (context.text like "* delete *" || context.text like "* -xdelete *" || context.text like "*/_delete_by_query*"))
}
unless { context.flags.containsAny(["--help", "--version"]) };

@id("redis-destroy")
@approval("operators")
@reason("it empties or stops the Redis server")
@advice("Delete keys by name, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  ["redis-cli", "valkey-cli", "keydb-cli"].contains(context.tool) &&
  (context.text like "* flushall *" || context.text like "* flushdb *" || context.text like "*call(*flush*" ||
   context.subcommands.containsAny(["shutdown", "swapdb", "debug segfault", "cluster reset", "config set dir", "config set dbfilename"]) ||
   // As in `redis-cli keys '*' | xargs redis-cli del`.
   (context.subcommands.containsAny(["del", "unlink"]) && context.computed && context.fed_by.contains(context.program)))
}
unless {
  context.subcommands.containsAny([
    "get", "set", "exists", "help", "command", "acl", "hget", "hset", "lpush", "rpush", "sadd", "publish", "keys", "echo"
  ])
};

@id("mongo-destroy")
@approval("operators")
@reason("it drops or empties a MongoDB collection or database")
@advice("Give the delete a filter, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  ["mongo", "mongosh"].contains(context.tool) &&
  (context.text like "*dropdatabase*" || context.text like "*.drop(*" || context.text like "*.dropcollection(*" ||
   context.text like "*.dropallusers(*" || context.text like "*.deletemany()*" || context.text like "*.deletemany({})*" ||
   context.text like "*.deletemany({ })*" || context.text like "*.deletemany( {} )*" ||
   context.text like "*.deletemany( { } )*" || context.text like "*command({drop:*" || context.text like "*command({ drop:*" ||
   context.text like "*.remove({})*" ||
   context.text like "*.remove({ })*" || context.text like "*.updatemany({},*")
};

@id("migration-reset")
@approval("operators")
@reason("it resets the application's database")
@advice("Write a migration that keeps the data, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  // Each tool by itself, or by a package manager that takes it for a script.
  ([
     "prisma", "drizzle-kit", "sequelize", "sequelize-cli", "typeorm", "knex", "mikro-orm", "supabase", "rails", "rake", "artisan",
     "console", "manage.py", "django-admin", "alembic", "flask", "flyway", "liquibase", "mix", "dotnet", "diesel", "sqlx", "cargo",
     "dbmate", "goose", "migrate", "atlas", "wp", "drush", "npm", "pnpm", "yarn", "bun", "python", "php", "ruby", "mvn", "mvnw",
     "gradle", "gradlew", "django"
   ].contains(context.tool)) &&
  (context.flags.containsAny(["--force-reset", "--accept-data-loss"]) ||
   context.args.containsAny([
     "db:drop", "db:drop:all", "db:reset", "db:purge", "db:purge:all", "db:truncate_all", "db:schema:load", "db:migrate:reset",
     "db:seed:replant", "db:wipe", "db:migrate:undo:all", "migrate:fresh", "migrate:reset", "migrate:refresh", "migration:fresh",
     "schema:drop", "schema:fresh", "ecto.drop", "ecto.reset", "doctrine:database:drop", "doctrine:schema:drop", "sql-drop",
     "sql:drop", "drop-all", "dropAll", "flyway:clean", "flywayClean", "reset_db"
   ]) ||
   context.text like "* migrate reset *" || context.text like "* db reset *" || context.text like "* db drop *" ||
   context.text like "* database drop *" || context.text like "* database reset *" || context.text like "* downgrade base *" ||
   context.text like "* db:rollback *step=*" || context.text like "* schema clean *" ||
   context.text like "* migrate:rollback --all *" ||
   context.text like "*drizzle-kit* push *--force *" || context.text like "*drizzle-kit* drop *" ||
   context.text like "*manage.py flush *" || context.text like "*manage.py migrate * zero *" ||
   (["django-admin", "django"].contains(context.tool) && context.args.containsAny(["flush", "zero"])) ||
   (context.tool == "flyway" && context.args.contains("clean")) ||
   (["dbmate", "goose", "migrate"].contains(context.tool) && context.args.containsAny(["drop", "reset", "-all"])))
}
unless { context.flags.containsAny(["--help", "--dry-run", "--sql", "--grep", "-k"]) };
