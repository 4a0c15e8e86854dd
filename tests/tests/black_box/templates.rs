//! Templates, from the store to an app's files. The library's own tests have the mistakes and the limits.

use std::fs;

use cloudtaser_protocol::Selection;
use cloudtaser_protocol::wire::FetchRequest;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_rig::postgresql::Postgresql;
use cloudtaser_rig::{store, until};
use cloudtaser_template::KeyTemplates;
use serde_json::{Map, Value, json};

use crate::modes::{Mode, Served, mounting};
use crate::support::client::Caller;
use crate::support::database::Database;
use crate::support::pki::Pki;
use crate::support::{Rig, shared, unique};

fn fields() -> Value {
    let texts = json!([
        "",
        " edge ",
        "yes",
        "Null",
        "~",
        "1",
        "1_000",
        "0x1f",
        "089",
        "1e3",
        ".5",
        "1.2.3",
        "12:30",
        "12:99",
        "2024-01-02",
        "2024-01-02T03:04:05Z",
        "- a",
        "a: b",
        "a #b",
        "#a",
        "*a",
        "it's",
        "\"quoted\"",
        "tab\tbell\u{7}",
        "é\u{2028}a",
        "one\ntwo",
        " indented\nblock\n",
        "kept\n\n",
        "space \nbefore",
        "word ".repeat(30) + "end",
        "x".repeat(100),
    ]);
    json!({
        "user": "shop", "pw": "p@ss w/ö+rd'\"<&>=$(x)~*", "empty": "", "tls.key": "first\n\nsecond\n", "a/b~c": "odd",
        "port": 5432, "ratio": 0.25, "big": 9_007_199_254_740_993_u64, "zero": 0, "yes": true, "no": false, "none": {},
        "list": ["one", "two"], "servers": [{ "name": "a", "weight": 1 }, { "name": "b", "weight": 2 }],
        "nested": { "host": "db", "key-10": "j", "key-9": "i", "Key": { "deep": [[], [1]] }, "_": "sign" },
        "keystore": "/u3+7QAAAAL0j7+/w6nD\n/4A=", "texts": texts,
        "json": r#"{"a": {"b": "c"}, "n": 2.5, "l": [1, 20, null]}"#,
        "yaml": "name: 'shop'\nbase: &b {port: 0x10, tls: on}\ncopy:\n  <<: *b\nlist:\n- 1.5\n- |\n  text\n",
    })
}

fn as_keys(templates: &[String]) -> Value {
    let key = |(number, template): (usize, &String)| {
        (number.to_string(), json!({ "template": template }))
    };
    Map::from_iter(templates.iter().enumerate().map(key)).into()
}

/// What the store's own agent renders.
fn rendered_by_the_agent(rig: &Rig, templates: &[String]) -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    fs::write(file("token"), &rig.store.root_token).unwrap();
    let entry = |(number, template): (usize, &String)| json!({ "contents": template, "destination": file(&number.to_string()) });
    let settings = json!({
        "exit_after_auth": true,
        "vault": { "address": rig.store.url(), "ca_cert": rig.store.ca_file() },
        "auto_auth": { "method": [{ "type": "token_file", "config": { "token_file_path": file("token") } }] },
        "template_config": { "exit_on_retry_failure": true },
        "template": Vec::from_iter(templates.iter().enumerate().map(entry)),
    });
    fs::write(file("agent.json"), settings.to_string()).unwrap();
    let shell = rig
        .eu
        .shell
        .with("FIELD", "user")
        .with("SETTINGS", file("agent.json"));
    shell
        .run(&format!(
            r#"timeout 60 {} agent -config "$SETTINGS""#,
            store::program()
        ))
        .unwrap();
    Vec::from_iter((0..templates.len()).map(|number| fs::read(file(&number.to_string())).unwrap()))
}

#[test]
fn each_gives_the_same_bytes_as_the_stores_own_agent() {
    Mode::in_each(|mode| {
        let rig = mode.rig();
        let mut app = mode.app();
        app.settings.push(("FIELD".into(), "user".into()));
        let team = app.pod.namespace.clone();
        let [kv2, short, kv1] =
            ["secret/data", "secret", "kv"].map(|mount| format!("{mount}/{team}/db"));
        rig.store.put(&kv2, fields()).unwrap();
        rig.store
            .put(&kv1, json!({ "user": "old", "pw": "two words", "port": 1 }))
            .unwrap();
        let mount = unique("database");
        let database = Database::start_at(rig, &mount);
        let static_role = database.static_role(rig, &mut app, 3600);
        rig.store
            .admin(
                "POST",
                &format!("{mount}/roles/web"),
                Postgresql::role("web", 600, 6000),
            )
            .unwrap();
        let dynamic = format!("{mount}/creds/web");
        let pki = Pki::start(rig);
        pki.role("web", json!({}));
        mode.grant(
            &app,
            &format!(
                "{kv2} {kv1} {static_role} {dynamic} {0}/issue/web {0}/cert/ca",
                pki.mount
            ),
        );

        let lines = include_str!("templates.txt").lines().skip(1);
        let places = [
            ("KV2", &kv2),
            ("SHORT", &short),
            ("KV1", &kv1),
            ("STATIC", &static_role),
            ("DYNAMIC", &dynamic),
            ("PKI", &pki.mount),
        ];
        let with_paths = |line: &str| {
            places
                .iter()
                .fold(line.replace("\\N", "\n"), |text, (word, path)| {
                    text.replace(word, path)
                })
        };
        let templates = Vec::from_iter(lines.map(with_paths));
        assert!(templates.len() >= 40);

        let served = Served::new(&app, json!({ "keys": as_keys(&templates) }));
        let running = served.stay();
        let mut differences = String::new();
        for (number, expected) in rendered_by_the_agent(rig, &templates).iter().enumerate() {
            let ours = served.bytes(&number.to_string());
            if ours != *expected {
                let [ours, expected] = [&ours, expected].map(|bytes| bytes.escape_ascii());
                differences += &format!(
                    "{}\n   ours: {ours}\n  agent: {expected}\n",
                    templates[number]
                );
            }
        }
        running.stop();
        assert!(differences.is_empty(), "{differences}");
    });
}

#[test]
fn only_the_fields_that_the_syntax_shows_leave_the_port() {
    let rig = shared();
    let app = rig.app(
        json!({ "pw": "wanted", "other": "unwanted", "map": { "a": "inner", "b": "beside" } }),
    );
    let delivered = |body: &str| {
        let template = format!(
            r#"{{{{ with secret "{}" }}}}{body}{{{{ end }}}}"#,
            app.paths
        );
        let stand_ins = mounting(json!({ "keys": as_keys(&[template]) }), false);
        let selection = KeyTemplates::of(&stand_ins)
            .unwrap()
            .select(&stand_ins, Selection::default())
            .unwrap();
        let mut caller = Caller::new(&rig.operator, &app);
        let FetchRequest {
            voucher, pod_token, ..
        } = caller.request.clone();
        caller.request = FetchRequest {
            voucher,
            pod_token,
            ..selection.to_wire()
        };
        let variables = caller.fetch().unwrap().variables;
        String::from_iter(
            variables
                .iter()
                .map(|variable| String::from_utf8_lossy(variable.expose())),
        )
    };
    assert_eq!(
        delivered("{{ with .Data.data }}{{ .pw }}{{ index .map \"a\" }}{{ end }}"),
        r#"{"Data":{"data":{"map":{"a":"inner"},"pw":"wanted"}}}"#
    );
    assert_has!(
        delivered("{{ range .Data.data }}{{ . }}{{ end }}"),
        "unwanted",
        "beside"
    );
}

#[test]
fn a_path_without_data_is_granted_recorded_and_withdrawn_as_the_path_that_is_read() {
    let rig = shared();
    let app = Mode::Port.app();
    let team = &app.pod.namespace;
    let path = format!("secret/data/{team}/common");
    rig.store.put(&path, json!({ "pw": "shared" })).unwrap();
    let served = Served::new(
        &app,
        json!({ "keys": as_keys(&[format!(r#"{{{{ (secret "secret/{team}/common").Data.data.pw }}}}"#)]) }),
    );
    let is_served = || served.start("cat $KEYS/0").finish().stdout == "shared";

    rig.eu.grant(&format!("prod '{team}*/web' {path}")).unwrap();
    until("the Port to know the shared grant", is_served).unwrap();
    assert_eq!(
        rig.records(&app, "delivery").last().unwrap()["paths"],
        json!([path])
    );
    // This is how another container asks whether a new pod could start.
    let could_start = || {
        let mut caller = Caller::new(&rig.operator, &app.clone().with("SECRET_PATHS", &path));
        caller.request.paths = vec![format!("secret/{team}/common")];
        caller.request.purpose = Purpose::Check.into();
        caller.fetch().is_ok()
    };
    assert!(could_start());
    rig.source(&format!("grants remove prod '{team}*/web' {path}"));
    assert_has!(served.refused(), "has no grant");
    assert!(!could_start());
}

#[test]
fn a_change_only_counts_where_it_changes_the_output_and_an_error_keeps_the_files() {
    Mode::in_each(|mode| {
        let app = mode.app();
        let path = format!("secret/data/{}/db", app.pod.namespace);
        let put = |fields| mode.rig().store.put(&path, fields).unwrap();
        put(json!({ "pw": "first" }));
        mode.grant(&app, &path);
        let template = format!(
            "{{{{ with secret \"{path}\" -}}}}\n{{{{ .Data.data.pw | toUpper }}}}{{{{ end }}}}"
        );
        let mut served = Served::new(
            &app,
            json!({ "keys": { "pw": { "template": template } }, "rotation": "signal" }),
        );
        served
            .app
            .settings
            .push(("CLOUDTASER_LOG_LEVEL".into(), "debug".into()));
        let mut running = served.stay();

        put(json!({ "pw": "First", "other": "new" }));
        assert_has!(
            running.logs("paths were read again"),
            "changed=0",
            "Nothing"
        );

        put(json!({ "renamed": "marker" }));
        let error = running.logs("the app keeps its values");
        assert_has!(
            error,
            "the template of pw in the stand-in own: line 2: the field \"pw\" is missing"
        );
        assert_eq!(served.text("pw"), "FIRST");

        put(json!({ "pw": "second" }));
        running.prints("signalled");
        assert_eq!(served.text("pw"), "SECOND");
        let ran = running.stop();
        assert_eq!(ran.stdout, "", "it was signalled once");
        assert!(!ran.stderr.to_lowercase().contains("second"));
    });
}

#[test]
fn templates_and_keys_share_one_set_of_credentials_which_a_failed_start_revokes() {
    Mode::in_each(|mode| {
        let rig = mode.rig();
        let database = Database::start_at(rig, &unique("database"));
        let leased = database.app(rig, 4, 12);
        let path = &leased.paths;
        let app = match mode {
            Mode::Port => leased.with("SECRET_PATHS", ""),
            Mode::Direct => crate::direct::direct(&leased).with("SECRET_PATHS", ""),
        };
        mode.grant(&app, path);
        let template =
            |field| json!({ "template": format!(r#"{{{{ (secret "{path}").Data.{field} }}}}"#) });
        let keys = json!({ "user": template("username"), "pw": template("password"), "plain": { "path": path, "field": "username" } });
        let served = Served::new(&app, json!({ "keys": keys, "rotation": "signal" }));
        let mut running = served.stay();
        let first = served.text("user");
        assert_eq!(database.users_of(&app), [served.text("plain")]);
        assert_eq!(first, served.text("plain"));

        running.prints("signalled");
        assert_ne!(served.text("user"), first);
        assert_eq!(served.text("user"), served.text("plain"));
        running.stop();
        until("the users to go", || database.users_of(&app).is_empty()).unwrap();

        database.change_role(
            rig,
            &leased,
            json!({ "default_ttl": 3600, "max_ttl": 3600 }),
        );
        assert_has!(
            Served::new(&app, json!({ "keys": { "pw": template("misspelt") } })).refused(),
            "misspelt"
        );
        until("the unused user to go", || {
            database.users_of(&app).is_empty()
        })
        .unwrap();
    });
}

#[test]
fn an_optional_key_waits_for_its_path() {
    let app = shared().plain_app().with("SECRET_PATHS", "");
    let later = format!("{}-later", app.paths);
    let template = format!(r#"[[ (secret "{later}").Data.data.pw ]] {{{{ stays }}}}"#);
    let spec = json!({ "keys": { "pw": { "template": template, "delimiters": ["[[", "]]"] } }, "rotation": "signal" });
    assert_has!(
        Served::new(&app, spec.clone()).refused(),
        "the store has no secret at"
    );
    let served = Served::with(&app, &mounting(spec, true));
    assert_eq!(served.output_of("ls $KEYS"), "");
    let mut running = served.stay();
    shared().store.put(&later, json!({ "pw": "now" })).unwrap();
    running.prints("signalled");
    assert_eq!(served.text("pw"), "now {{ stays }}");
    running.stop();
}
