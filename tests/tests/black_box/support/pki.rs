//! A PKI engine whose issuer is below a root, and what its certificates say.

use serde_json::{Value, json};
use x509_parser::pem::Pem;

use super::{Rig, merged, unique};

pub struct Pki<'a> {
    rig: &'a Rig,
    pub mount: String,
    pub root: String,
    pub issuer: String,
}

pub struct Certificate {
    /// As the store spells it.
    pub serial_number: String,
    /// The subject, and then the other names.
    pub names: String,
    pub public_key: Vec<u8>,
}

impl<'a> Pki<'a> {
    pub fn start(rig: &'a Rig) -> Self {
        let mount = unique("pki");
        let root_mount = format!("{mount}-root");
        let post = |path: String, body: Value| {
            rig.store.admin("POST", &path, body).unwrap()["data"].take()
        };
        for mount in [&mount, &root_mount] {
            post(format!("sys/mounts/{mount}"), json!({ "type": "pki" }));
        }
        let named = |name| json!({ "common_name": name, "key_type": "ec", "ttl": "100h" });
        let root = post(
            format!("{root_mount}/root/generate/internal"),
            merged(named("root"), json!({ "ttl": "200h" })),
        );
        let request = post(
            format!("{mount}/intermediate/generate/internal"),
            named("issuer"),
        );
        let issuer = post(
            format!("{root_mount}/root/sign-intermediate"),
            json!({ "csr": request["csr"], "common_name": "issuer", "ttl": "100h" }),
        );
        let [root, issuer] =
            [root, issuer].map(|data| format!("{}\n", data["certificate"].as_str().unwrap()));
        post(
            format!("{mount}/intermediate/set-signed"),
            json!({ "certificate": format!("{issuer}{root}") }),
        );
        Self {
            rig,
            mount,
            root,
            issuer,
        }
    }

    /// It allows names below `shop.svc`. Returns the path at which it signs.
    pub fn role(&self, name: &str, changes: Value) -> String {
        let role = json!({ "allowed_domains": "shop.svc", "allow_subdomains": true, "ttl": "1h", "key_type": "ec" });
        self.rig
            .store
            .admin(
                "POST",
                &format!("{}/roles/{name}", self.mount),
                merged(role, changes),
            )
            .unwrap();
        format!("{}/sign/{name}", self.mount)
    }

    pub fn certificates_issued(&self) -> usize {
        let listed = self
            .rig
            .store
            .admin("GET", &format!("{}/certs?list=true", self.mount), "");
        listed.map_or(0, |reply| {
            reply["data"]["keys"].as_array().map_or(0, Vec::len)
        })
    }
}

impl Certificate {
    /// The first of a file.
    pub fn parse(pem: &str) -> Self {
        let pem = Pem::iter_from_buffer(pem.as_bytes())
            .next()
            .unwrap()
            .unwrap();
        let certificate = pem.parse_x509().unwrap();
        let others = certificate
            .subject_alternative_name()
            .unwrap()
            .unwrap()
            .value
            .general_names
            .iter();
        let digits = format!("{:040x}", certificate.serial);
        let pairs = digits
            .as_bytes()
            .chunks(2)
            .map(String::from_utf8_lossy)
            .skip_while(|pair| pair == "00");
        Self {
            serial_number: Vec::from_iter(pairs).join(":"),
            names: format!(
                "{} {}",
                certificate.subject(),
                Vec::from_iter(others.map(ToString::to_string)).join(" ")
            ),
            public_key: certificate.public_key().subject_public_key.data.to_vec(),
        }
    }

    pub fn is_for(&self, key_pem: &str) -> bool {
        rcgen::KeyPair::from_pem(key_pem).unwrap().public_key_raw() == self.public_key
    }
}
