//! Where a Postgres URL leads. sqlx reads most of one; this adds what else libpq takes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::{ConnectOptions, Error, Row};
use url::form_urlencoded;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// sqlx would log the value of any other, and that may be a secret.
const READ_BY_SQLX: &str = "user password dbname hostaddr application_name options sslmode ssl-mode sslrootcert \
                            ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key statement-cache-capacity";

/// "Recorded first" needs a commit that has reached the disk; stronger settings are left alone. The others have the server
/// end a statement whose connection was dropped, and free the locks of one that has gone silent.
const SET_UP: &str = "
    DO $$ BEGIN SET client_connection_check_interval = 250; EXCEPTION WHEN OTHERS THEN NULL; END $$;
    SET idle_in_transaction_session_timeout = '4s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Target {
    pub url: String,
    hosts: Vec<PgConnectOptions>,
    /// From `target_session_attrs`: whether the server must be read-only, or must not be.
    demands_read_only: Option<bool>,
    connect_timeout: Duration,
    /// The host that last served, which is tried first.
    last: AtomicUsize,
}

pub struct Connected {
    pub connection: PgConnection,
    pub options: PgConnectOptions,
    pub is_read_only: bool,
}

impl Target {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let invalid = |cause: &str| Error::Configuration(cause.into());
        let rest = url.split_once("://").ok_or_else(|| invalid("the URL has no `://`"))?.1;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));

        let (mut kept, mut demands_read_only, mut connect_timeout) = (Vec::new(), None, CONNECT_TIMEOUT);
        let (mut names, mut ports) = (String::new(), String::new());
        for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
            match (name.as_str(), value.as_str()) {
                ("host", _) => names = value,
                ("port", _) => ports = value,
                ("target_session_attrs", "any" | "prefer-standby") => {}
                ("target_session_attrs", "read-write" | "primary") => demands_read_only = Some(false),
                ("target_session_attrs", "read-only" | "standby") => demands_read_only = Some(true),
                ("target_session_attrs", _) => return Err(invalid("target_session_attrs has none of libpq's values")),
                ("connect_timeout", seconds) => {
                    let seconds: u16 =
                        seconds.parse().map_err(|_| invalid("connect_timeout is a number of seconds"))?;
                    connect_timeout = connect_timeout.max(Duration::from_secs(seconds.into()));
                }
                // With no file, the system's authorities are trusted.
                ("sslrootcert", "system") => {}
                (name, _) if READ_BY_SQLX.split(' ').any(|known| known == name) || name.starts_with("options[") => {
                    kept.push((name.to_owned(), value));
                }
                (name, _) => tracing::warn!("the database URL's parameter {name:.40} has no effect"),
            }
        }
        // As in libpq, naming the authorities asks for the server's certificate to be checked against them.
        let has = |name: &str, value: &str| kept.iter().any(|it| it.0 == name && (value.is_empty() || it.1 == value));
        let mode =
            match form_urlencoded::parse(query.as_bytes()).any(|it| it == ("sslrootcert".into(), "system".into())) {
                true if has("sslmode", "") && !has("sslmode", "verify-full") => {
                    return Err(invalid("sslrootcert=system needs sslmode=verify-full"));
                }
                true => Some("verify-full"),
                false => (has("sslmode", "require") && has("sslrootcert", "")).then_some("verify-ca"),
            };
        kept.extend(mode.map(|mode| ("sslmode".into(), mode.into())));

        let count = [hosts, &names, &ports].map(|list| list.split(',').count()).into_iter().max().unwrap_or(1);
        let one = |place: usize| {
            let pick =
                |list: &'_ str| list.split(',').nth(place).or(list.split(',').next()).unwrap_or_default().to_owned();
            let own = [("host", pick(&names)), ("port", pick(&ports))].into_iter().filter(|it| !it.1.is_empty());
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&kept).extend_pairs(own).finish();
            let host = match pick(hosts) {
                // A URL cannot have a user and no host. The query's host takes this one's place.
                host if host.is_empty() && !login.is_empty() => "localhost".to_owned(),
                host => host,
            };
            let at = if login.is_empty() { "" } else { "@" };
            let options: PgConnectOptions = format!("postgres://{login}{at}{host}/{database}?{query}").parse()?;
            // PgBouncer refuses a start-up parameter that it does not know.
            Ok(options.extra_float_digits(None).disable_statement_logging())
        };
        let hosts = (0..count).map(one).collect::<Result<_, Error>>()?;
        Ok(Self { url: url.to_owned(), hosts, demands_read_only, connect_timeout, last: 0.into() })
    }

    /// To the first host that takes writes, unless the URL demands otherwise or there is none.
    pub async fn connect(&self) -> Result<Connected, Error> {
        let (mut fallback, mut failure) = (None, None);
        let hosts = self.hosts.iter().enumerate().cycle().skip(self.last.load(Relaxed)).take(self.hosts.len());
        for (place, options) in hosts {
            match tokio::time::timeout(self.connect_timeout, connect(options)).await {
                Ok(Ok(found)) if found.is_read_only == self.demands_read_only.unwrap_or(false) => {
                    self.last.store(place, Relaxed);
                    return Ok(found);
                }
                Ok(Ok(found)) => fallback = Some(found),
                Ok(Err(error)) => failure = Some(error),
                Err(_) => failure = Some(super::timed_out("connecting", self.connect_timeout)),
            }
        }
        let unfit = || std::io::Error::other("no host is of the kind that target_session_attrs demands").into();
        fallback.filter(|_| self.demands_read_only.is_none()).ok_or_else(|| failure.unwrap_or_else(unfit))
    }
}

pub async fn is_read_only(connection: impl sqlx::PgExecutor<'_>) -> Result<bool, Error> {
    Ok(sqlx::raw_sql("SHOW transaction_read_only").fetch_one(connection).await?.try_get::<&str, _>(0)? == "on")
}

async fn connect(options: &PgConnectOptions) -> Result<Connected, Error> {
    let mut connection = options.connect().await?;
    sqlx::raw_sql(SET_UP).execute(&mut connection).await?;
    let is_read_only = is_read_only(&mut connection).await?;
    Ok(Connected { connection, options: options.clone(), is_read_only })
}

#[cfg(test)]
mod tests {
    use sqlx::postgres::PgSslMode;

    use super::*;

    fn hosts(url: &str) -> Vec<String> {
        let place = |it: &PgConnectOptions| format!("{}@{}:{}", it.get_username(), it.get_host(), it.get_port());
        Target::parse(url).unwrap().hosts.iter().map(place).collect()
    }

    #[test]
    fn several_hosts_are_read_in_both_of_libpqs_spellings() {
        assert_eq!(hosts("postgres://u:p%40@a:1,[::1]:2/db?target_session_attrs=read-write"), ["u@a:1", "u@[::1]:2"]);
        assert_eq!(hosts("postgresql://u@/db?host=a,b&port=1,2"), ["u@a:1", "u@b:2"]);
        assert_eq!(hosts("postgresql:///db?host=a,b&port=7&user=u"), ["u@a:7", "u@b:7"]);
    }

    #[test]
    fn naming_the_authorities_has_the_certificate_checked() {
        let mode = |query| Target::parse(&format!("postgres://a/db?{query}")).map(|it| it.hosts[0].get_ssl_mode());
        assert!(matches!(mode("sslrootcert=system"), Ok(PgSslMode::VerifyFull)));
        assert!(matches!(mode("sslmode=require&sslrootcert=ca.pem"), Ok(PgSslMode::VerifyCa)));
        assert!(matches!(mode("sslmode=require"), Ok(PgSslMode::Require)));
        assert!(mode("sslmode=require&sslrootcert=system").is_err() && mode("target_session_attrs=x").is_err());
    }
}
