//! Every command that writes to the store: cut off after each of its requests, run with a token that lacks one right,
//! and run twice at once. Who can read what is then asked of the store itself.

use std::collections::BTreeSet;
use std::{fs, thread};

use cloudtaser_host::keys;
use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::eu::EuHost;
use cloudtaser_rig::shell::{Ran, Shell};
use cloudtaser_rig::store::{Storage, Store};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::client::{log_in, workload_claims};
use crate::support::fake_store::FakeStore;
use crate::support::{error_of, kubernetes, unique};

const CLUSTER: &str = include_str!("../../golden/1/registry/prod.json");
const PLAN: &str = r#"version = 1
cluster = "prod"
workloads = [{ namespace = "ID", kind = "Deployment", name = "a", service_account = "a", uses = [], secrets = ["one", "two"] }]
secrets = [
  { namespace = "ID", name = "one", path = "secret/data/ID/one", keys = ["PW"] },
  { namespace = "ID", name = "two", path = "secret/data/ID/two", keys = ["PW"] },
]"#;
const EXPORT: &str = r#"{"version":1,"secrets":{"ID/one":{"PW":"1"},"ID/two":{"PW":"2"}}}"#;

/// What sets the scene, and the command. `ID` is a name for one trial, `KEY` a Port's key, and `ONE` and `TWO` paths.
/// Each step is one of `cloudtaser-cli source`, or starts with `!` and is one of [`World::prepare`].
const CASES: &[(&[&str], &str)] = &[
    (&[], "grant prod ID/a ONE --image one"),
    (
        &["grant prod ID/a ONE"],
        "grant prod ID/a TWO --require-enforced",
    ),
    (
        &["grant prod ID/a ONE --image one"],
        "grant prod ID/a TWO --image two",
    ),
    (
        &["grant prod ID/a ONE"],
        "grant prod ID/b TWO --role ID.a --image two --yes",
    ),
    (
        &["grant prod ID/a ONE", "!delete the role"],
        "grant prod ID/a TWO",
    ),
    (&[], "grant prod 'ID/*' ONE --role shared_ID"),
    (
        &["grant --direct near ID/a ONE"],
        "grant --direct near ID/b TWO --role ID.a --yes",
    ),
    (&["grant prod ID/a ONE TWO"], "grants remove prod ID/a ONE"),
    (&["grant prod ID/a ONE"], "grants remove prod ID/a ONE"),
    (
        &[
            "grant prod ID/a ONE --role shared_ID",
            "grant prod ID/b ONE --role shared_ID",
        ],
        "grants remove prod ID/a",
    ),
    (
        &["!plan", "grant prod ID/a ONE"],
        "apply-plan --require-enforced",
    ),
    (&["!plan"], "import-secrets < export"),
    (&[], "introduce ID"),
    (&["!cluster"], "clusters suspend ID"),
    (&["!cluster", "clusters suspend ID"], "clusters resume ID"),
    (&["!cluster"], "clusters revoke ID"),
    (&["!cluster"], "clusters approve ID"),
    (&[], "ports add KEY"),
    (&["ports add KEY"], "ports remove KEY"),
    (&["ports add KEY"], "ports remove KEY --stolen"),
    (&[], "ports rotate-ticket-key"),
    (&[], "relay add ID.invalid --key KEY --tenant eu"),
    (&["!relay"], "relay remove ID.invalid"),
    (
        &["grant prod ID/a ONE TWO", "!lost removal"],
        "restore reapply",
    ),
    (
        &["grant prod ID/a ONE TWO", "!lost removal"],
        "restore accept --yes",
    ),
    (&["!unmount"], "bootstrap"),
    (
        &["bootstrap", "!prod", "grant prod ID/a ONE"],
        "teardown --yes",
    ),
    (
        &[],
        "target connect --auth-path ID -n cloudtaser-interruptions",
    ),
];

struct World {
    store: Store,
    front: FakeStore,
    shell: Shell,
    port_key: SecretKey,
    _folder: TempDir,
}

/// One run of a case, under names of its own.
struct Trial {
    id: String,
    key: SecretKey,
    command: String,
}

type Facts = BTreeSet<String>;

impl World {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
        let front = FakeStore::start(&store);
        let eu = EuHost::bootstrap(
            &folder.path().join("eu"),
            &store,
            &[("BAO_ADDR", &front.url())],
        )
        .unwrap();
        store
            .admin(
                "POST",
                "sys/auth/kubernetes/near",
                json!({ "type": "kubernetes" }),
            )
            .unwrap();
        let port_key = keys::read(&eu.shell.folder.join("port.key")).unwrap();
        let shell = eu
            .admin
            .with("KUBECONFIG", kubernetes().shell.folder.join("kubeconfig"));
        Self {
            store,
            front,
            shell,
            port_key,
            _folder: folder,
        }
    }

    fn begin(&self, (steps, command): (&[&str], &str)) -> Trial {
        let mut trial = Trial {
            id: unique("t"),
            key: SecretKey::generate(),
            command: String::new(),
        };
        for step in ["!clean up"].iter().chain(steps) {
            match step.strip_prefix('!') {
                Some(step) => self.prepare(step, &trial),
                None => _ = self.shell.run(&trial.line(step)).unwrap(),
            }
        }
        trial.command = trial.line(command);
        trial
    }

    fn prepare(&self, step: &str, trial: &Trial) {
        let write_file = |name: &str, text: &str| {
            fs::write(self.shell.folder.join(name), text.replace("ID", &trial.id)).unwrap()
        };
        let write_record = |name: &str, record: Value| {
            self.store.admin(
                "POST",
                &format!("cloudtaser-registry/data/{name}"),
                json!({ "data": record }),
            )
        };
        let mut cluster: Value = CLUSTER.parse().unwrap();
        cluster["suspended_at"].take();
        let relay = |name: &str| json!({ "address": format!("{name}.invalid:443"), "key": trial.key.public(), "tenant": "eu" });
        let roster = |relays: &[Value]| json!({ "format": 1, "relays": relays, "ports": [self.port_key.public()] });
        match step {
            // So that each trial of a case takes the same requests.
            "clean up" => {
                for folder in [
                    "auth/cloudtaser/role",
                    "cloudtaser-registry/metadata/withdrawals",
                    "cloudtaser-registry/metadata/clusters",
                ] {
                    for name in self.list(folder).into_iter().filter(|name| name != "port") {
                        self.store
                            .admin("DELETE", &format!("{folder}/{name}"), "")
                            .unwrap();
                    }
                }
                _ = fs::remove_file(self.shell.folder.join("withdrawals.json"));
                write_file("token", &self.store.root_token);
                // A teardown leaves no registry.
                _ = write_record("roster", roster(&[relay("other")]));
                _ = write_record("clusters/prod", cluster);
            }
            "prod" => _ = write_record("clusters/prod", cluster).unwrap(),
            "cluster" => _ = write_record(&format!("clusters/{}", trial.id), cluster).unwrap(),
            "relay" => {
                _ = write_record("roster", roster(&[relay("other"), relay(&trial.id)])).unwrap()
            }
            "delete the role" => {
                _ = self
                    .store
                    .admin(
                        "DELETE",
                        &format!("auth/cloudtaser/role/prod.{}.a", trial.id),
                        "",
                    )
                    .unwrap()
            }
            "unmount" => {
                for mount in [
                    "sys/auth/cloudtaser",
                    "sys/mounts/cloudtaser-registry",
                    "sys/policies/acl/cloudtaser-port",
                ] {
                    self.store.admin("DELETE", mount, "").unwrap();
                }
            }
            "plan" => {
                write_file("cloudtaser-plan.toml", PLAN);
                write_file("export", EXPORT);
            }
            // As a Port keeps it, after a restore to before the removal.
            "lost removal" => {
                let what = json!({ "kind": "path", "cluster": "prod", "role": "ID.a", "path": "secret/data/ID/one", "kept": [] });
                let row = json!({ "what": what, "round": 1, "stage": "done", "at": "2026-01-02T03:04:05Z" });
                let memory = json!({ "format": 1, "clusters": {}, "withdrawals": { "prod.ID.a path secret/data/ID/one": row } });
                write_file("withdrawals.json", &memory.to_string());
            }
            other => panic!("{other}"),
        }
    }

    fn read(&self, path: &str) -> Value {
        self.store
            .admin("GET", path, "")
            .map_or(Value::Null, |mut reply| reply["data"].take())
    }

    fn list(&self, folder: &str) -> Vec<String> {
        serde_json::from_value(self.read(&format!("{folder}?list=true"))["keys"].take())
            .unwrap_or_default()
    }

    /// All the access that there is under the trial's names.
    fn facts(&self, trial: &Trial) -> Facts {
        let id = &trial.id;
        let mut facts = Facts::new();
        let paths = ["one", "two"].map(|name| format!("secret/data/{id}/{name}"));
        let roles = self.list("auth/cloudtaser/role");
        for role in roles.iter().filter(|role| role.contains(id)) {
            for account in ["a", "b"] {
                for (image, enforced) in [("one", "false"), ("one", "true"), ("two", "false")] {
                    let mut claims = workload_claims("prod", &format!("{id}/{account}"));
                    claims["image"] = image.into();
                    claims["enforced"] = enforced.into();
                    let Some(auth) = log_in(&self.store, &self.port_key, role, claims) else {
                        continue;
                    };
                    let asked = json!({ "token": auth["client_token"], "paths": paths });
                    let rights = self.store.admin("POST", "sys/capabilities", asked).unwrap();
                    let readable = paths.iter().filter(|path| rights[path] == json!(["read"]));
                    facts.extend(readable.map(|path| {
                        format!("{account} of {image}, enforced {enforced}, reads {path}")
                    }));
                }
            }
        }
        let direct = self.read(&format!("auth/kubernetes/near/role/{id}.a"));
        for account in direct["bound_service_account_names"]
            .as_array()
            .into_iter()
            .flatten()
        {
            let policy = self
                .read(&format!(
                    "sys/policies/acl/{}",
                    direct["token_policies"][0].as_str().unwrap()
                ))
                .to_string();
            facts.extend(
                paths
                    .iter()
                    .filter(|path| policy.contains(*path))
                    .map(|path| format!("{account} reads {path} directly")),
            );
        }
        for path in &paths {
            facts.extend(
                self.read(path)
                    .get("data")
                    .map(|value| format!("{path} is {value}")),
            );
        }

        let cluster = self.read(&format!("cloudtaser-registry/data/clusters/{id}"))["data"].take();
        let roster = self.read("cloudtaser-registry/data/roster")["data"].take();
        let logs_in = |key| {
            log_in(
                &self.store,
                key,
                "port",
                json!({ "aud": "cloudtaser-registry", "sub": "port" }),
            )
            .is_some()
        };
        let is_served = cluster["cluster"].is_object() && cluster["suspended_at"].is_null();
        let others = [
            (
                is_served,
                format!(
                    "the cluster is served with the keys {}",
                    cluster["cluster"]["identity"]["signing_keys"]
                ),
            ),
            (
                cluster["introduction"].is_object(),
                "a token is open".into(),
            ),
            (logs_in(&self.port_key), "the first Port logs in".into()),
            (logs_in(&trial.key), "the second Port logs in".into()),
            (
                roster["ports"]
                    .to_string()
                    .contains(&trial.key.public().to_string()),
                "clusters trust the second Port".into(),
            ),
            (
                roster["relays"].to_string().contains(id),
                "the relay is used".into(),
            ),
            (
                self.read(&format!("auth/{id}/config")).is_object(),
                "the store asks the cluster".into(),
            ),
        ];
        facts.extend(
            others
                .into_iter()
                .filter(|(holds, _)| *holds)
                .map(|(_, fact)| fact),
        );
        facts.iter().map(|fact| fact.replace(id, "ID")).collect()
    }

    /// What a finished command has not left half done.
    fn leftovers(&self, trial: &Trial) -> Vec<String> {
        let mut found = Vec::new();
        for page in self.list("cloudtaser-registry/metadata/withdrawals") {
            found.push(
                self.read(&format!("cloudtaser-registry/data/withdrawals/{page}"))["data"]
                    .to_string(),
            );
        }
        found.retain(|page| page.contains("begun"));
        found.extend(
            self.read("sys/auth")
                .as_object()
                .unwrap()
                .keys()
                .filter(|mount| mount.contains("rehearsal"))
                .cloned(),
        );
        found.extend(self.list(&format!("auth/{}/role", trial.id)));
        let roles = self.list("auth/cloudtaser/role");
        let policies = self
            .list("sys/policies/acl")
            .into_iter()
            .filter(|policy| policy.contains(&trial.id));
        found.extend(policies.filter(|policy| {
            policy
                .strip_prefix("cloudtaser.")
                .is_some_and(|role| !roles.iter().any(|known| known == role))
        }));
        found
    }

    /// As after 30 s.
    fn let_locks_lapse(&self) {
        _ = self
            .store
            .admin("DELETE", "cloudtaser-registry/metadata/locks/admin", "");
        for lock in self
            .list("sys/policies/acl")
            .iter()
            .filter(|policy| policy.contains(".lock@"))
        {
            self.store
                .admin("DELETE", &format!("sys/policies/acl/{lock}"), "")
                .unwrap();
        }
    }

    /// It may do everything but write there.
    fn token_without(&self, path: &str) -> String {
        let all = ["create", "read", "update", "delete", "list", "sudo"];
        let rules = json!({ "path": { "*": { "capabilities": all }, path: { "capabilities": ["read", "list", "sudo"] } } });
        self.store
            .admin(
                "POST",
                "sys/policies/acl/almost",
                json!({ "policy": rules.to_string() }),
            )
            .unwrap();
        let made = self.store.admin(
            "POST",
            "auth/token/create",
            json!({ "policies": ["almost"], "no_default_policy": true }),
        );
        made.unwrap()["auth"]["client_token"]
            .as_str()
            .unwrap()
            .into()
    }

    fn run(&self, trial: &Trial) -> Ran {
        self.shell.attempt(&trial.command, "").unwrap()
    }

    fn check(&self, case: (&[&str], &str)) {
        let trial = self.begin(case);
        let before = self.facts(&trial);
        self.front.requested.lock().unwrap().clear();
        self.front.line.lock().unwrap().written.clear();
        crate::support::succeeded(self.run(&trial));
        let requests = self.front.requested.lock().unwrap().len();
        let written = BTreeSet::from_iter(
            self.front
                .line
                .lock()
                .unwrap()
                .written
                .iter()
                .map(|path| path.replace(&trial.id, "ID")),
        );
        let asked = self.facts(&trial);
        let changes_no_access =
            ["ports rotate-ticket-key", "restore accept --yes"].contains(&case.1);
        assert_eq!(before == asked, changes_no_access, "{}: {asked:?}", case.1);
        assert_eq!(self.leftovers(&trial), [""; 0], "{}", case.1);

        let check_and_finish = |trial: &Trial, mishap: &str, ran: Ran| {
            let context = format!("`{}`, {mishap}: {ran:?}", case.1);
            let now = self.facts(trial);
            assert_eq!(
                Vec::from_iter(now.difference(&(&before | &asked))),
                [""; 0],
                "{context}"
            );
            assert!(ran.status != Some(0) || now == asked, "{context}");
            self.let_locks_lapse();
            let again = self.run(trial);
            // A removal that has nothing left to do fails.
            let had_finished = now == asked && again.stderr.to_lowercase().contains("nothing was");
            assert!(
                again.status == Some(0) || had_finished,
                "{context}, and then {again:?}"
            );
            assert_eq!(
                (self.facts(trial), self.leftovers(trial)),
                (asked.clone(), Vec::new()),
                "{context}"
            );
        };
        for cut in 1..=requests {
            let trial = self.begin(case);
            self.front.line.lock().unwrap().requests_left = Some(cut);
            let ran = self.run(&trial);
            self.front.line.lock().unwrap().requests_left = None;
            check_and_finish(&trial, &format!("cut after request {cut}"), ran);
        }
        for path in written {
            let trial = self.begin(case);
            // These end in a number that differs from trial to trial.
            let varying = [".lock@", "/withdrawals/"]
                .iter()
                .find_map(|mark| Some(format!("{}{mark}*", path.split_once(mark)?.0)));
            let token = self.shell.folder.join("token");
            fs::write(
                &token,
                self.token_without(&varying.unwrap_or(path.replace("ID", &trial.id))),
            )
            .unwrap();
            let ran = self.run(&trial);
            fs::write(&token, &self.store.root_token).unwrap();
            check_and_finish(&trial, &format!("with no right to write {path}"), ran);
        }
        let trial = self.begin(case);
        let both = thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| self.run(&trial)))
                .map(|run| run.join().unwrap())
        });
        let ran = both
            .into_iter()
            .max_by_key(|ran| ran.status == Some(0))
            .unwrap();
        check_and_finish(&trial, "twice at once", ran);
    }
}

impl Trial {
    fn line(&self, words: &str) -> String {
        let words = words
            .replace("ONE", "secret/data/ID/one")
            .replace("TWO", "secret/data/ID/two");
        let words = words
            .replace("ID", &self.id)
            .replace("KEY", &self.key.public().to_string());
        let side = if words.starts_with("target ") {
            ""
        } else {
            "source "
        };
        format!("cloudtaser-cli {side}{words} --token-file token")
    }
}

#[test]
fn no_command_gives_more_than_it_names_wherever_it_stops_and_running_it_again_finishes_it() {
    let namespace = "cloudtaser-interruptions";
    kubernetes()
        .api(
            "POST",
            "/api/v1/namespaces",
            json!({ "metadata": { "name": namespace } }),
        )
        .unwrap();
    crate::direct::make_reviewer(namespace);
    let cases = std::sync::Mutex::new(CASES.iter());
    let next = || cases.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Some(case) = next() {
                    World::new().check(*case);
                }
            });
        }
    });
}

#[test]
fn a_command_says_what_it_waits_for_and_a_removal_of_nothing_fails() {
    let world = World::new();
    let trial = world.begin((&[], "grant prod ID/a ONE"));
    let until = jiff::Timestamp::now() + std::time::Duration::from_secs(5);
    world
        .store
        .admin(
            "POST",
            "cloudtaser-registry/data/locks/admin",
            json!({ "data": { "format": 1, "until": until } }),
        )
        .unwrap();
    let ran = world.run(&trial);
    assert_eq!(ran.status, Some(0));
    assert_has!(ran.stderr, "Waiting for another command");

    for words in [
        "ports remove KEY",
        "ports remove KEY --stolen",
        "relay remove typo.invalid",
        "grants remove prod ID/typo",
    ] {
        assert_has!(
            error_of(&world.shell, &trial.line(words)).to_lowercase(),
            "nothing was"
        );
    }
    // A policy that `source grant` did not make gives this one.
    let rules = json!({ "path": { "kv/theirs": { "capabilities": ["read"] } } }).to_string();
    world
        .store
        .admin(
            "POST",
            "sys/policies/acl/theirs",
            json!({ "policy": rules }),
        )
        .unwrap();
    let role = json!({ "role_type": "jwt", "token_policies": ["theirs", format!("cloudtaser.prod.{}.a", trial.id)] });
    world
        .store
        .admin(
            "POST",
            &format!("auth/cloudtaser/role/prod.{}.a", trial.id),
            role,
        )
        .unwrap();
    assert_has!(
        error_of(
            &world.shell,
            &trial.line("grants remove prod ID/a kv/theirs")
        ),
        "nothing was removed"
    );
}

#[test]
fn direct_grants_made_at_once_all_hold() {
    let world = World::new();
    let grant = |n| {
        world.shell.run(&format!(
            "cloudtaser-cli source grant --direct near shop/sa{n} kv/p{n} --role team --yes"
        ))
    };
    let plain = |n| {
        world.shell.run(&format!(
            "cloudtaser-cli source grant --direct near shop/web kv/p{n}"
        ))
    };
    thread::scope(|scope| (0..6).for_each(|n| _ = scope.spawn(move || plain(n).unwrap())));
    let printed = plain(0).unwrap();
    assert!(
        (0..6).all(|n| printed.contains(&format!("  kv/p{n}\n"))),
        "{printed}"
    );
    thread::scope(|scope| (0..6).for_each(|n| _ = scope.spawn(move || grant(n).unwrap())));
    let printed = grant(0).unwrap();
    assert!(
        (0..6).all(|n| printed.contains(&format!("  kv/p{n}\n"))
            && printed.contains(&format!("shop/sa{n}"))),
        "{printed}"
    );
    assert!(!world.list("sys/policies/acl").concat().contains("lock"));
}

#[test]
fn on_openbao_an_edit_keeps_the_fields_that_it_does_not_own() {
    let world = World::new();
    let trial = world.begin((&["grant prod ID/a ONE TWO"], "grants remove prod ID/a ONE"));
    let id = &trial.id;
    let policy = format!("sys/policies/acl/cloudtaser.prod.{id}.a");
    let text = world.read(&policy)["policy"].as_str().unwrap().replacen(
        r#""read""#,
        r#""read", "list""#,
        1,
    );
    let theirs = [
        (
            policy.clone(),
            json!({ "expiration": "2099-01-01T00:00:00Z", "cas_required": true, "allow_slashes_in_identity_templates": true }),
        ),
        (
            format!("auth/cloudtaser/role/prod.{id}.a"),
            json!({ "token_no_default_policy": false, "bound_audiences": ["cloudtaser-workload", "x"], "clock_skew_leeway": 5 }),
        ),
        (
            "auth/cloudtaser/config".into(),
            json!({ "default_role": "port" }),
        ),
        (
            "sys/policies/acl/cloudtaser-port".into(),
            json!({ "expiration": "2099-01-01T00:00:00Z" }),
        ),
    ];
    for (path, fields) in &theirs {
        let mut stored = world.read(path);
        stored
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        stored["cas"] = stored["version"].clone();
        if *path == policy {
            stored["policy"] = text.clone().into();
        }
        world.store.admin("POST", path, stored).unwrap();
    }
    for words in [
        "grants remove prod ID/a ONE",
        "grant prod ID/a kv/three",
        "ports add KEY",
        "ports remove KEY",
        "bootstrap",
    ] {
        world.shell.run(&trial.line(words)).unwrap();
    }
    for (path, fields) in &theirs {
        let stored = world.read(path);
        fields
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(stored[name], *value, "{path}"));
    }
    let rules: Value = world.read(&policy)["policy"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        rules["path"][format!("secret/data/{id}/one")]["capabilities"],
        json!(["list"])
    );
}
