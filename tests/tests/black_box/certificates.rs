//! Certificates, from the store's real PKI engine.

use std::fs;

use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{Call, Parameter};
use cloudtaser_rig::manual;
use cloudtaser_rig::shell::printed_command;
use serde_json::{Value, json};

use crate::modes::{Mode, Served};
use crate::support::app::App;
use crate::support::client::Caller;
use crate::support::pki::{Certificate, Pki};
use crate::support::{merged, shared};

pub fn spec(path: &str, changes: Value) -> Value {
    let certificate = merged(
        json!({ "path": path, "commonName": "web.shop.svc" }),
        changes,
    );
    json!({ "certificate": certificate, "rotation": "signal" })
}

/// Checks that the key belongs to it.
fn certificate_of(served: &Served) -> Certificate {
    let certificate = Certificate::parse(&served.text("tls.crt"));
    assert!(certificate.is_for(&served.text("tls.key")));
    certificate
}

#[test]
fn the_manuals_examples_give_a_certificate_and_render() {
    let rig = shared();
    let app = rig
        .app(json!({ "password": "it's 100%" }))
        .with("SECRET_PATHS", "");
    let app = app
        .with("OF_POD_NAME", "web-0")
        .with("OF_POD_IPS", "10.1.2.3");
    let block = |page, language| manual::blocks(page, None, language).unwrap().concat();
    let served = |page| {
        let stand_in: Value =
            serde_saphyr::from_str(&block(page, "yaml").replace("secret/data/shop/db", &app.paths))
                .unwrap();
        Served::new(&app, stand_in["spec"].clone())
    };
    let commands = block("guides/certificates.md", "sh")
        .replace("prod-us shop/web", &format!("prod {}", app.workload()));
    rig.eu.admin.run(&format!("set -e\n{commands}")).unwrap();
    let root = rig.eu.admin.run("cat root.pem").unwrap();
    assert_eq!(
        served("guides/certificates.md")
            .output_of("cat $KEYS/ca.crt")
            .trim(),
        root.trim()
    );
    assert_eq!(
        served("reference/templates.md")
            .output_of(r#". $KEYS/app.env; echo "$PASSWORD"; cat $KEYS/url"#),
        "it's 100%\npostgres://shop:it%27s%20100%25@db/shop"
    );
}

#[test]
fn the_pod_makes_the_kind_of_key_that_its_role_wants_and_each_serial_number_is_recorded() {
    Mode::in_each(|mode| {
        let pki = Pki::start(mode.rig());
        let app = mode
            .app()
            .with("OF_POD_NAME", "web-0")
            .with("OF_POD_IPS", "10.1.2.3");
        mode.grant(&app, &format!("'{}/sign/*'", pki.mount));
        let names = json!({ "dnsNames": ["$(POD_NAME).shop.svc"], "ipAddresses": ["$(POD_IP)"], "uris": ["spiffe://shop/web"] });
        let mut serial_numbers = Vec::new();
        for (role, public_key_bytes) in [
            (json!({ "key_type": null }), 270),
            (
                json!({ "key_type": "rsa", "key_bits": 3072, "use_csr_sans": false }),
                398,
            ),
            (json!({ "key_type": "any" }), 65),
            (json!({ "key_bits": 384 }), 97),
            (json!({ "key_type": "ed25519" }), 32),
        ] {
            let path = pki.role(
                "web",
                merged(role, json!({ "allowed_uri_sans": "spiffe://shop/*" })),
            );
            let served = Served::new(&app, spec(&path, names.clone()));
            let running = served.stay();
            let certificate = certificate_of(&served);
            assert_eq!(certificate.public_key.len(), public_key_bytes);
            assert_has!(
                certificate.names,
                "CN=web.shop.svc",
                "(web.shop.svc)",
                "(web-0.shop.svc)",
                "0a:01:02:03",
                "spiffe://shop/web"
            );
            assert!(served.text("tls.crt").ends_with(&pki.issuer));
            assert_eq!(served.text("ca.crt"), pki.root);
            serial_numbers.push(json!(certificate.serial_number));
            running.stop();
        }
        if mode == Mode::Port {
            let records = mode.rig().records(&app, "certificate");
            assert_eq!(
                Vec::from_iter(records.iter().map(|record| record["serial_number"].clone())),
                serial_numbers
            );
            assert_has!(
                mode.rig().source("audit"),
                format!("{}/sign/web", pki.mount),
                serial_numbers[0].as_str().unwrap()
            );
        }
    });
}

#[test]
fn the_grant_and_the_role_decide_and_each_refusal_has_its_next_step() {
    Mode::in_each(|mode| {
        let rig = mode.rig();
        let pki = Pki::start(rig);
        let app = mode.app();
        let path = pki.role("web", json!({}));
        let own = Served::new(&app, spec(&path, json!({})));
        rig.eu
            .admin
            .run(printed_command(&own.refused(), "cloudtaser-cli source grant").unwrap())
            .unwrap();
        own.output_of("true");
        assert_has!(
            Served::new(&app, spec(&pki.role("other", json!({})), json!({}))).refused(),
            "the store denied"
        );
        assert_has!(
            app.with("SECRET_PATHS", &path).refused(),
            "gives certificates",
            "spec.certificate"
        );

        let foreign = [
            json!({ "commonName": "web.bank.svc" }),
            json!({ "dnsNames": ["web.bank.svc"] }),
        ]
        .map(|names| Served::new(&app, spec(&path, names)));
        for served in &foreign {
            assert_has!(served.refused(), "web.bank.svc not allowed by this role");
        }
        pki.role("web", json!({ "allowed_domains": "shop.svc,bank.svc" }));
        for served in &foreign {
            served.output_of("true");
        }

        pki.role("web", json!({ "generate_lease": true }));
        assert_has!(own.refused(), "generate_lease=false");
        if mode == Mode::Port {
            let withheld = rig.records(&app, "certificate").pop().unwrap();
            assert_eq!(withheld["reason"], "CertificateRefused");
            assert!(withheld["serial_number"].is_string());
        }
    });
}

#[test]
fn a_call_writes_nothing_whatever_the_workloads_policy_allows() {
    let rig = shared();
    let pki = Pki::start(rig);
    let app = rig.plain_app();
    let team = &app.pod.namespace;
    let mount = &pki.mount;
    let signing = pki.role("web", json!({}));
    let all = json!({ "capabilities": ["create", "update", "read"] });
    let policy = json!({ "path": { format!("kv/{team}/*"): all, format!("{mount}/*"): all } });
    rig.store
        .admin(
            "POST",
            &format!("sys/policies/acl/cloudtaser.prod.{team}.web"),
            json!({ "policy": policy.to_string() }),
        )
        .unwrap();

    let key = rcgen::KeyPair::generate().unwrap();
    let mut request = rcgen::CertificateParams::new(["web.shop.svc".to_owned()]).unwrap();
    request
        .distinguished_name
        .push(rcgen::DnType::CommonName, "web.shop.svc");
    let csr = request.serialize_request(&key).unwrap().pem().unwrap();
    let call = |path: &str, name: &str| {
        let mut caller = Caller::new(&rig.operator, &app);
        let parameters = vec![Parameter {
            name: name.into(),
            value: csr.clone(),
        }];
        caller.request.paths.clear();
        caller.request.purpose = Purpose::Call.into();
        caller.request.call = Some(Call {
            path: path.into(),
            parameters,
        });
        caller.fetch()
    };
    call(&signing, "csr").unwrap();
    assert_has!(
        call(&signing, "issuer_ref").unwrap_err().message,
        "no parameter"
    );

    let login = rig
        .login(&format!("prod.{team}.web"), "prod", &app.workload())
        .unwrap();
    let issued = pki.certificates_issued();
    let forbidden = [
        format!("kv/{team}/sign/web"),
        format!("{mount}/roles/issue"),
        format!("{mount}/sign-verbatim/web"),
    ];
    for path in &forbidden {
        let refusal = call(path, "csr").unwrap_err();
        assert_has!(refusal.message, "nothing else is ever written to");
        assert_eq!(rig.record_of(&refusal.to_string())["paths"], json!([path]));
        assert!(rig.store.admin("GET", path, "").is_err());
    }
    assert_eq!(pki.certificates_issued(), issued);
    for path in &forbidden {
        let token = login["client_token"].as_str().unwrap();
        let (status, reply) = rig
            .store
            .request(token, "POST", path, json!({ "csr": csr }).to_string())
            .unwrap();
        assert!(status < 300, "{path}: {reply}");
    }
}

fn token_file_of(app: &App) -> &str {
    let setting = app
        .settings
        .iter()
        .rfind(|(name, _)| name.ends_with("_TOKEN_FILE"));
    &setting.unwrap().1
}

#[test]
fn it_is_renewed_by_its_real_lifetime_and_on_request_and_a_refusal_keeps_the_files() {
    Mode::in_each(|mode| {
        let pki = Pki::start(mode.rig());
        let path = pki.role("web", json!({ "ttl": null, "max_ttl": "9s" }));
        let app = mode.app();
        mode.grant(&app, &path);
        let folder = tempfile::tempdir().unwrap();
        let token_file = folder.path().join("token");
        fs::copy(token_file_of(&app), &token_file).unwrap();
        let served = Served::new(
            &app.with("TOKEN_FILE", token_file.to_str().unwrap()),
            spec(&path, json!({ "ttl": "24h" })),
        );

        let mut running = served.stay();
        let first = certificate_of(&served);
        pki.role("web", json!({ "allowed_domains": "bank.svc" }));
        assert_has!(
            running.logs("the app keeps its values"),
            "not allowed by this role"
        );
        assert_eq!(certificate_of(&served).serial_number, first.serial_number);

        pki.role("web", json!({}));
        running.prints("signalled");
        let second = certificate_of(&served);
        assert_ne!(second.public_key, first.public_key);

        fs::write(folder.path().join("reissue"), "now").unwrap();
        running.prints("signalled");
        assert_ne!(certificate_of(&served).public_key, second.public_key);
        running.stop();
    });
}

#[test]
fn templates_with_the_same_call_share_one_certificate() {
    let rig = shared();
    let pki = Pki::start(rig);
    let path = pki.role("web", json!({})).replace("/sign/", "/issue/");
    let app = Mode::Port.app();
    Mode::Port.grant(&app, &path);
    let keys = json!({
        "tls.crt": { "template": format!(r#"{{{{ (secret "{path}" "ttl=1h" "common_name=web.shop.svc").Data.certificate }}}}"#) },
        "tls.key": { "template": format!(r#"{{{{ (pkiCert "{path}" "common_name=web.shop.svc" "ttl=1h").Key }}}}"#) },
    });
    let served = Served::new(&app, json!({ "keys": keys }));
    let running = served.stay();
    let records = rig.records(&app, "certificate");
    assert_eq!(records.len(), 1);
    assert_eq!(
        records[0]["serial_number"],
        certificate_of(&served).serial_number
    );
    running.stop();
}

#[test]
fn a_key_that_the_store_makes_only_leaves_if_it_is_wanted() {
    let rig = shared();
    let pki = Pki::start(rig);
    let path = pki.role("web", json!({})).replace("/sign/", "/issue/");
    let app = rig.plain_app();
    Mode::Port.grant(&app, &path);
    for wants_private_key in [false, true] {
        let mut caller = Caller::new(&rig.operator, &app);
        caller.request.paths.clear();
        caller.request.purpose = Purpose::Call.into();
        caller.request.wants_private_key = wants_private_key;
        caller.request.call = Some(Call {
            path: path.clone(),
            parameters: vec![Parameter {
                name: "common_name".into(),
                value: "web.shop.svc".into(),
            }],
        });
        let reply = caller.fetch().unwrap().variables.remove(0);
        let data = String::from_utf8_lossy(reply.expose());
        assert_has!(data, "BEGIN CERTIFICATE");
        assert_eq!(data.contains("PRIVATE KEY"), wants_private_key);
    }
}

#[test]
fn a_grant_gives_each_kind_of_path_its_least_right_and_refuses_what_could_never_work() {
    let rig = shared();
    let pki = Pki::start(rig);
    let app = Mode::Port.app();
    let team = &app.pod.namespace;
    let mount = &pki.mount;
    let signing = pki.role("web", json!({}));
    let grant = |path: &str| format!("grant prod {} '{path}' 2>&1", app.workload());
    let rights = |path: &str| {
        let login = rig
            .login(&format!("prod.{team}.web"), "prod", &app.workload())
            .unwrap();
        let asked = json!({ "token": login["client_token"], "paths": [path] });
        rig.store.admin("POST", "sys/capabilities", asked).unwrap()[path].take()
    };
    for (path, right, printed) in [
        (signing.clone(), "update", "certificate: {path: "),
        (format!("{mount}/issue/web"), "update", "pkiCert"),
        (format!("{mount}/sign/wep"), "update", "Did you mean"),
        (format!("{mount}/cert/ca"), "read", "CloudTaserSecret"),
        (format!("kv/{team}/sign/web"), "read", "CloudTaserSecret"),
        (
            format!("{team}/sign/web"),
            "read",
            "once its engine is mounted",
        ),
    ] {
        assert_has!(rig.source(&grant(&path)), printed);
        assert_eq!(rights(&path), json!([right]), "{path}");
    }

    for engine in ["transit", "database"] {
        rig.store
            .admin(
                "POST",
                &format!("sys/mounts/{team}-{engine}"),
                json!({ "type": engine }),
            )
            .unwrap();
    }
    for (path, next_step) in [
        (format!("{mount}/*"), "sign/ROLE"),
        (format!("{mount}/sign-verbatim/web"), "sign/ROLE"),
        (
            pki.role("leased", json!({ "generate_lease": true })),
            "generate_lease=false",
        ),
        (format!("{team}-transit/decrypt/key"), "only takes a write"),
        (
            format!("{team}-database/static-roles/app"),
            "static-creds/app",
        ),
    ] {
        assert_has!(
            rig.source_error(&grant(&path).replace(" 2>&1", "")),
            "was not granted",
            next_step
        );
        assert_eq!(rights(&path), json!(["deny"]));
    }

    assert_has!(rig.source("grants list"), signing);
    rig.source(&format!("grants remove prod {} {signing}", app.workload()));
    assert_eq!(rights(&signing), json!(["deny"]));
}
