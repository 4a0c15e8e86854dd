//! `target discover`, on a real API server.

use std::thread;

use cloudtaser_rig::shell::Shell;
use serde_json::{Value, json};

use crate::support::{is_full_run, json_of, kubernetes, shared, unique};

pub struct Shop {
    pub namespace: String,
    /// With the cluster and the store in reach, in a folder of its own.
    pub shell: Shell,
}

impl Shop {
    pub fn new() -> Self {
        let (namespace, mut shell) = (
            unique("shop"),
            shared()
                .eu
                .admin
                .with("KUBECONFIG", kubernetes().shell.folder.join("kubeconfig")),
        );
        shell.folder = shared().folder.path().join(&namespace);
        std::fs::create_dir(&shell.folder).unwrap();
        kubernetes()
            .api(
                "POST",
                "/api/v1/namespaces",
                json!({ "metadata": { "name": namespace } }),
            )
            .unwrap();
        Self { namespace, shell }
    }

    pub fn create(&self, api: &str, kind: &str, object: Value) {
        kubernetes()
            .api(
                "POST",
                &format!("/{api}/v1/namespaces/{}/{kind}", self.namespace),
                object,
            )
            .unwrap();
    }

    pub fn secret(&self, name: &str, values: Value) {
        self.create(
            "api",
            "secrets",
            json!({ "metadata": { "name": name }, "stringData": values }),
        );
    }

    /// `app` has further fields for its one container, and `pod` for its spec.
    pub fn deployment(&self, name: &str, annotations: Value, mut app: Value, mut pod: Value) {
        (app["name"], app["image"]) = (json!("app"), json!("example/app:1"));
        pod["containers"] = json!([app]);
        let template = json!({ "metadata": { "labels": { "app": name }, "annotations": annotations }, "spec": pod });
        let spec = json!({ "selector": { "matchLabels": { "app": name } }, "template": template });
        self.create(
            "apis/apps",
            "deployments",
            json!({ "metadata": { "name": name }, "spec": spec }),
        );
    }

    pub fn plan(&self) -> Value {
        json_of(
            self.shell
                .attempt(
                    &format!(
                        "cloudtaser-cli target discover -n {} --json",
                        self.namespace
                    ),
                    "",
                )
                .unwrap(),
        )
    }
}

pub fn by_key(name: &str, secret: &str, key: &str) -> Value {
    json!({ "name": name, "valueFrom": { "secretKeyRef": { "name": secret, "key": key } } })
}

pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|workload| workload["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {list:#}"))
}

#[test]
fn each_use_is_found_and_no_value_is_written() {
    let (shop, none) = (Shop::new(), || json!({}));
    shop.secret(
        "db",
        json!({ "user": "marker-1", "pw": "marker-2", "host": "marker-3" }),
    );
    shop.secret("tls", json!({ "tls.key": "marker-4" }));
    shop.create(
        "api",
        "configmaps",
        json!({ "metadata": { "name": "later" }, "data": { "DB_host": "h" } }),
    );
    let optional = json!({ "name": "MAYBE", "valueFrom": { "secretKeyRef": { "name": "absent", "key": "k", "optional": true } } });
    let app = json!({
        "envFrom": [{ "prefix": "DB_", "secretRef": { "name": "db" } }, { "configMapRef": { "name": "later" } }],
        "env": [{ "name": "DB_user", "value": "marker-5" }, by_key("KEY", "tls", "tls.key"), optional],
        "volumeMounts": [{ "name": "plain", "mountPath": "/etc/tls/" }, { "name": "projected", "mountPath": "/keys" }],
    });
    let sources =
        json!([{ "secret": { "name": "db", "items": [{ "key": "pw", "path": "db/password" }] } }]);
    let volumes = json!([{ "name": "plain", "secret": { "secretName": "tls" } }, { "name": "projected", "projected": { "sources": sources } }]);
    shop.deployment(
        "web",
        none(),
        app,
        json!({ "volumes": volumes, "imagePullSecrets": [{ "name": "pull" }] }),
    );
    let injector = json!({
        "vault.hashicorp.com/agent-inject": "true",
        "vault.hashicorp.com/agent-inject-secret-pw": "kv/shop/db",
        "vault.hashicorp.com/agent-inject-template-pw": "{{- with secret \"kv/shop/db\" -}}\n{{ .Data.data.password }}\n{{- end }}\n",
    });
    shop.deployment("injector", injector, none(), none());
    let bank = json!({ "vault.security.banzaicloud.io/vault-role": "shop" });
    shop.deployment(
        "bank",
        bank,
        json!({ "env": [{ "name": "PW", "value": "vault:secret/data/shop#pw" }] }),
        none(),
    );
    shop.secret("pull", json!({ ".dockerconfigjson": r#"{"auths":{}}"# }));
    shop.deployment(
        "unconcerned",
        none(),
        json!({ "env": [{ "name": "ADDRESS", "value": "vault:8200" }] }),
        none(),
    );

    let plan = shop.plan();
    assert_eq!(plan["workloads"].as_array().unwrap().len(), 3);
    let uses = [
        "app: DB_* from db#*",
        "app: KEY from tls#tls.key",
        "app: /etc/tls/ from tls#*",
        "app: /keys from db#pw",
    ];
    assert_eq!(named(&plan["workloads"], "web")["uses"], json!(uses));
    assert_eq!(
        named(&plan["workloads"], "injector")["uses"],
        json!(["app: /vault/secrets/pw from kv/data/shop/db#password"])
    );
    assert_eq!(
        named(&plan["workloads"], "bank")["store_fields"],
        json!({ "secret/data/shop": ["pw"] })
    );
    assert_eq!(plan["cannot_move"].as_array().unwrap().len(), 1);
    assert_has!(
        named(&plan["cannot_move"], "pull")["reason"].to_string(),
        "pull secret"
    );
    let written = shop
        .shell
        .run(&format!(
            "cloudtaser-cli target discover -n {} && cat *.toml",
            shop.namespace
        ))
        .unwrap();
    assert!(
        written.contains("3 workloads can move, with 2 Secrets") && !written.contains("marker"),
        "{written}"
    );
}

#[test]
fn every_kind_of_reference_and_workload_moves_and_a_secret_that_cannot_has_its_reason() {
    let (shop, none) = (Shop::new(), || json!({}));
    for name in ["db", "lacking", "other-role"] {
        shop.secret(name, json!({ "pw": "x", "user": "y" }));
    }
    shop.secret("indirect", json!({ "pw": "vault:secret/data/a#b" }));
    let renewed =
        json!({ "name": "renewed", "annotations": { "cert-manager.io/certificate-name": "a" } });
    shop.create(
        "api",
        "secrets",
        json!({ "metadata": renewed, "stringData": { "pw": "x" } }),
    );
    let env = |secret| json!({ "env": [by_key("PW", secret, "pw")] });
    let template = json!({ "vault.hashicorp.com/agent-inject": "true", "vault.hashicorp.com/agent-inject-template-db": "\n{{ file \"/a\" }}" });
    let role = json!({ "cloudtaser.io/secretstore-role": "other" });
    let obstacles = [
        ("absent", none(), env("absent"), "it does not exist"),
        (
            "renewed",
            none(),
            json!({ "env": [by_key("A", "renewed", "pw"), by_key("B", "db", "pw")] }),
            "cert-manager",
        ),
        (
            "indirect",
            none(),
            env("indirect"),
            "references for Bank-Vaults",
        ),
        (
            "lacking",
            none(),
            json!({ "env": [by_key("PW", "lacking", "other")] }),
            "has no key other",
        ),
        ("other-role", role, env("other-role"), "a role of its own"),
        (
            "templated",
            template,
            none(),
            "the template of db: line 2: there is no function file",
        ),
        (
            "pinned",
            none(),
            json!({ "env": [{ "name": "PW", "value": "vault:secret/data/a#pw#2" }] }),
            "pins a version",
        ),
    ];
    for (name, annotations, app, _) in &obstacles {
        shop.deployment(name, annotations.clone(), app.clone(), none());
    }
    let mixed = json!({ "name": "v", "projected": { "sources": [{ "secret": { "name": "db" } }, { "configMap": { "name": "c" } }] } });
    let app = json!({
        "env": [by_key("PW", "db", "pw"), by_key("USER", "db", "user"), { "name": "URL", "value": "u:$(PW)" }], "args": ["$(URL)"],
        "volumeMounts": [{ "name": "v", "mountPath": "/etc/pw", "subPath": "pw" }],
    });
    shop.deployment("web", none(), app, json!({ "volumes": [mixed] }));
    let pod = json!({ "restartPolicy": "Never", "containers": [{ "name": "app", "image": "a", "env": env("db")["env"] }] });
    shop.create(
        "apis/batch",
        "jobs",
        json!({ "metadata": { "name": "once" }, "spec": { "template": { "spec": pod } } }),
    );
    let owners = json!([{ "apiVersion": "example.eu/v1", "kind": "Database", "name": "main", "uid": "1", "controller": true }]);
    let schedule =
        json!({ "schedule": "@daily", "jobTemplate": { "spec": { "template": { "spec": pod } } } });
    shop.create(
        "apis/batch",
        "cronjobs",
        json!({ "metadata": { "name": "owned", "ownerReferences": owners }, "spec": schedule }),
    );

    let plan = shop.plan();
    for (name, .., cause) in obstacles {
        assert_has!(
            named(&plan["cannot_move"], name)["reason"].to_string(),
            cause
        );
    }
    let names = |list: &str| {
        Vec::from_iter(
            plan[list]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| entry["name"].as_str().unwrap()),
        )
    };
    assert_eq!(names("workloads"), ["renewed", "web", "owned", "once"]);
    assert_eq!(names("secrets"), ["db"]);
    assert_eq!(plan["secrets"][0]["allow_in_arguments"], json!(["pw"]));
}

#[test]
fn a_secret_must_stay_for_an_ingress_or_a_role_that_reads_it() {
    let shop = Shop::new();
    let names = ["free", "of-an-ingress", "of-a-role"];
    names
        .iter()
        .for_each(|name| shop.secret(name, json!({ "pw": "x" })));
    shop.deployment(
        "web",
        json!({}),
        json!({ "env": names.map(|name| by_key("PW", name, "pw")) }),
        json!({}),
    );
    let backend = json!({ "service": { "name": "web", "port": { "number": 80 } } });
    let spec = json!({ "defaultBackend": backend, "tls": [{ "secretName": "of-an-ingress" }] });
    shop.create(
        "apis/networking.k8s.io",
        "ingresses",
        json!({ "metadata": { "name": "front" }, "spec": spec }),
    );
    let allow = |role: &str, options: &str| {
        let namespace = &shop.namespace;
        let line = format!(
            "kubectl -n {namespace} create role {role} --verb get --resource secrets {options} &&
            kubectl -n {namespace} create rolebinding {role} --role {role} --serviceaccount {namespace}:operator"
        );
        shop.shell.run(&line).unwrap();
    };
    let reasons = || {
        let plan = shop.plan();
        names.map(|name| named(&plan["secrets"], name)["must_stay"].clone())
    };
    allow("one", "--resource-name of-a-role");
    let by_role = |role| {
        json!([format!(
            "the service account operator may read it, by the Role {role}"
        )])
    };
    assert_eq!(
        reasons(),
        [
            Value::Null,
            json!(["the Ingress front names it"]),
            by_role("one")
        ]
    );
    allow("all", "");
    assert_eq!(reasons()[0], by_role("all"));
}

#[test]
fn thousands_of_workloads_are_listed_in_pages() {
    const THREADS: usize = 8;
    let (shop, count) = (Shop::new(), if is_full_run() { 5000 } else { 600 });
    let make = |number: usize| {
        let name = format!("app-{number}");
        shop.secret(&name, json!({ "pw": "x" }));
        shop.deployment(
            &name,
            json!({}),
            json!({ "env": [by_key("PW", &name, "pw")] }),
            json!({}),
        );
    };
    thread::scope(|scope| {
        (0..THREADS).for_each(|first| {
            _ = scope.spawn(move || (first..count).step_by(THREADS).for_each(make))
        })
    });
    let lists = || {
        let counts = r#"kubectl get --raw /metrics | grep '^apiserver_request_total{code="200".*resource="deployments".*verb="LIST"'"#;
        let printed = shop.shell.attempt(counts, "").unwrap().stdout;
        printed
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
            .sum::<usize>()
    };
    let before = lists();
    let printed = shop
        .shell
        .run(&format!(
            "cloudtaser-cli target discover -n {}",
            shop.namespace
        ))
        .unwrap();
    assert_has!(
        printed,
        format!("{count} workloads can move, with {count} Secrets")
    );
    assert!(lists() - before >= count.div_ceil(250));
    assert_has!(
        shop.shell
            .run("cloudtaser-cli source apply-plan --cluster prod --dry-run")
            .unwrap(),
        format!("/app-{}", count - 1)
    );
}
