//! Redaction hides secrets in their usual forms, and nothing of what a command does.

use std::sync::Arc;

use sandgate_audit::{DecisionRecord, Redactor};
use sandgate_policies::{Command, Exec, Operation, Question};

const SECRETS: [&str; 3] = ["q7Lm2XbV9tRz4KwP", "hKtWqZpRxNvBmYcD", "Tr0ub4dor-3x"];

/// One a line. `§` stands for the secret, and `¶` for a line break.
const FORMS: &str = r#"
mariadb -h db -uroot -p§ -e 'select 1'
sudo docker exec db mysqldump -p'§' shop
ssh db "mysql -p§ -e 'show tables'"
sshpass -p§ scp -P 22 a b:
docker login -u ann -p § registry.test
unzip -P § a.zip
sqlcmd -S db -U sa -P "§"
sqlplus scott/§@orcl
keytool -list -storepass §
openssl pkcs12 -export -passout pass:§
htpasswd -b .htpasswd ann §
rabbitmqctl add_user ann §
redis-cli AUTH §
curl -fsSu ann:§ https://a.test
curl --user=ann:§ https://a.test
http -a ann:§ a.test
lftp -u ann,§ a.test
deploy --refresh-token §
deploy --webhook_secret=§
java -Ddb.password=§ -jar a.jar
helm install a b --set auth.rootPassword=§
npm config set //registry.test/:_authToken §
git config --global github.token §
printf '%s\n' § | docker login --password-stdin
echo 'ann:§' | sudo chpasswd
sudo -S true <<< '§'
PGPASSWORD=§ psql
env MYSQL_PWD="§" mysql
SECRET_KEY_BASE=§ rails s
export MAILGUN_KEY='§'
git clone https://ann:§@a.test/r.git
psql postgres://:§@db/shop
curl -H "Authorization: Basic §" a.test
curl -H 'Cookie: theme=dark; session=§' a.test
curl -H "PRIVATE-TOKEN: §" a.test
curl 'https://a.test/?a=1&access_token=§&b=2'
curl -d 'user=ann&pass=§' a.test
curl -d '{"clientSecret":"§"}' a.test
cat > a.ini <<E¶[default]¶aws_secret_access_key = §¶E
cat > a.yml <<E¶db:¶  password: §¶E
cat > a.yml <<E¶- name: DB_PASSWORD¶  value: "§"¶E
cat > a.php <<'E'¶define('DB_PASSWORD', '§');¶$a = ['api_key' => '§'];¶E
echo 'machine a.test login ann password §' > .netrc
python -c "connect(host='db', password='§')"
python -c "requests.get(url, auth=('ann', '§'))"
python -c "os.environ['API_TOKEN'] = '§'"
psql -c "ALTER ROLE ann WITH PASSWORD '§'"
"#;

fn redactor() -> Redactor {
    Redactor::new(&[r"ACME-(\d{6})".into()]).unwrap()
}

fn record(redactor: &Redactor, exec: Exec) -> DecisionRecord {
    let summary = exec.command.text().into_owned();
    let mut record = DecisionRecord {
        reason: Some(format!("exec `{summary}` is refused")),
        question: Some(Question::new(Arc::default(), vec![Operation::Exec(exec)])),
        ..DecisionRecord::new("", "", "exec", summary)
    };
    redactor.decision(&mut record);
    record
}

fn with_token(line: &str, value: &str) -> Exec {
    Exec { env: [("MY_TOKEN".into(), value.into())].into(), ..Exec::line(line) }
}

#[test]
fn no_usual_form_of_a_secret_is_stored() {
    let lines = FORMS.trim().lines().flat_map(|form| SECRETS.map(|it| (form.replace('§', it).replace('¶', "\n"), it)));
    let stored = |line: &str| serde_json::to_string(&record(&redactor(), Exec::line(line))).unwrap();
    let leaks: Vec<_> = lines.filter(|(line, secret)| stored(line).contains(secret)).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[test]
fn only_the_secret_is_masked() {
    let key = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj";
    let block = |line: &str, last: &str| {
        format!(
            "cat <<E\n-----BEGIN PGP PRIVATE KEY BLOCK-----\n\n{line}\n{last}\n-----END PGP PRIVATE KEY BLOCK-----\nE"
        )
    };
    for (line, expected) in [
        ("git clone https://bob:p@ss@host/r.git", "git clone https://bob:REDACTED@host/r.git"),
        ("curl -H 'Authorization: Bearer abcdef123' x", "curl -H 'Authorization: Bearer REDACTED' x"),
        ("DB_PASSWORD=hunter2; run", "DB_PASSWORD=REDACTED; run"),
        ("export API_KEY=\"a b&c\" && run", "export API_KEY=\"REDACTED REDACTED&REDACTED\" && run"),
        ("sshpass -p hunter ssh -p 22 a", "sshpass -p REDACTED ssh -p 22 a"),
        ("echo AKIAAAAAAAAAAAAAAAAA eyJhbGciOiJ9.eyJzdWIiOiJ9.c2ln", "echo REDACTED REDACTED"),
        ("lookup ACME-123456", "lookup ACME-REDACTED"),
        (&block(key, "YWJj"), &block("REDACTED", "REDACTED")),
    ] {
        assert_eq!(record(&redactor(), Exec::line(line)).summary, expected);
    }
    let argv = |words: [&str; 4]| Exec::new(Command::Argv(words.map(Into::into).into()));
    let stored = record(&redactor(), argv(["mysql", "--password", "hunter2", "it's"])).question.unwrap().operations;
    assert_eq!(stored, [Operation::Exec(argv(["mysql", "--password", "REDACTED", "it's"]))]);
}

#[test]
fn ordinary_work_is_left_alone() {
    for line in [
        "run --max_tokens=4096 --token-file t.txt --tokenizer gpt2 --no-password db",
        "TOKEN=$(cat f) run --password \"$PW\"",
        "mysql -p shop; mkdir -p a/b; docker run -p 80:80 -u 0:0 nginx",
        "grep -rn 'password:' src 'docs'",
        "pip install task-runner-with-a-long-name; env | grep npm_config_global_prefix_x",
        "python -c 'sorted(a, key=len); token = tokens[0]; f(password=password, primary_key=True)'",
        "git checkout 4111111111111111111111111111111111111111",
    ] {
        assert_eq!(record(&redactor(), Exec::line(line)).summary, line);
    }
}

#[test]
fn an_agent_cannot_erase_its_command() {
    for (line, value) in [
        ("rm -rf /srv/data", "rm -rf /srv/data"),
        ("rm -rf /srv/data", "/srv/data"),
        ("rm --no-preserve-root -r /", "no-preserve-root"),
        ("shutdown", "shutdown"),
        ("sudo timeout 5 shutdown now", "shutdown"),
        ("sudo ./q7Lm2XbV9tRz4KwP", "q7Lm2XbV9tRz4KwP"),
        ("kubectl delete namespace prod", "delete"),
        ("true;reboot", "true;reboot"),
        ("cat > s <<E\nshutdown\nE", "shutdown"),
        ("python -c 'import shutil; shutil.rmtree(a)'", "shutil.rmtree"),
        ("API_TOKEN=reboot; $API_TOKEN", ""),
        ("sshpass -p x; sudo --password reboot", ""),
    ] {
        let stored = record(&redactor(), with_token(line, value)).summary;
        assert_eq!(stored, line.replace("-p x", "-p REDACTED"));
    }
    let smuggled = record(&redactor(), Exec::line(r#"echo 'token="a'; rm -rf x > y; echo '"'"#)).summary;
    assert!(smuggled.contains("; rm -rf ") && smuggled.contains(" > "), "{smuggled}");
}

#[test]
fn an_approver_sees_where_a_value_was_masked_and_its_length() {
    let (shown, exec) = (redactor().showing_lengths(), with_token("send plain1value -v", "plain1value"));
    let record = record(&shown, exec.clone());
    assert_eq!(record.summary, "send [REDACTED:11] -v");
    assert_eq!(record.reason.unwrap(), "exec `send [REDACTED:11] -v` is refused");
    assert_eq!(shown.variable(&exec, "MY_TOKEN").unwrap(), "[REDACTED:11]");
    assert_eq!(shown.variable(&with_token("$MY_TOKEN", "rm -r data"), "MY_TOKEN").unwrap(), "rm -r [REDACTED:4]");
}
