//! A CycloneDX bill of materials: each crate that is compiled into a released program, and the images' C library.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use cloudtaser_host::program::run;
use serde_json::{Value, json};

use crate::SOURCE;

const PROGRAMS: [&str; 10] = [
    "cli",
    "node-agent",
    "node-service",
    "operator",
    "port",
    "relay",
    "s3-proxy",
    "volume-plugin",
    "wrapper",
    "wrapper-direct",
];

pub fn render(version: &str) -> Result<String> {
    let checksums = checksums()?;
    let mut components = BTreeMap::new();
    let mut dependencies = Vec::new();
    for program in PROGRAMS.map(|name| format!("cloudtaser-{name}")) {
        let mut uses = BTreeSet::new();
        for Crate {
            name,
            version,
            licence,
        } in crates_of(&program)?
        {
            // Our own libraries have no checksum, and count as the program.
            let Some(checksum) = checksums.get(&(name.clone(), version.clone())) else {
                continue;
            };
            let purl = format!("pkg:cargo/{name}@{}", version.replace('+', "%2B"));
            let licence = match (name.as_str(), licence.as_str()) {
                // Its manifest only names the file LICENSE-MIT.
                ("libyaml-safer", "") => "MIT".into(),
                (_, "") => {
                    bail!("the manifest of {name} names no licence. Look it up, and add it here")
                }
                (_, named) => named.replace('/', " OR "),
            };
            let component = json!({
                "type": "library", "bom-ref": purl, "purl": purl, "name": name, "version": version,
                "licenses": [{ "expression": licence }],
                "hashes": [{ "alg": "SHA-256", "content": checksum }],
            });
            components.insert(purl.clone(), component);
            uses.insert(purl);
        }
        // Each program is in an image.
        uses.insert("glibc".into());
        dependencies.push(json!({ "ref": program, "dependsOn": uses }));
        components.insert(
            program.clone(),
            component("application", &program, version, "Apache-2.0"),
        );
    }
    components.insert(
        "glibc".into(),
        component(
            "library",
            "glibc",
            &crate::own_glibc()?,
            "LGPL-2.1-or-later",
        ),
    );
    let bill = json!({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": { "component": component("application", "cloudtaser", version, "Apache-2.0") },
        "components": Vec::from_iter(components.into_values()),
        "dependencies": dependencies,
    });
    Ok(format!("{bill:#}\n"))
}

fn component(kind: &str, name: &str, version: &str, licence: &str) -> Value {
    json!({ "type": kind, "bom-ref": name, "name": name, "version": version, "licenses": [{ "expression": licence }] })
}

struct Crate {
    name: String,
    version: String,
    licence: String,
}

fn crates_of(program: &str) -> Result<Vec<Crate>> {
    let options = [
        "--locked",
        "--edges=normal,no-proc-macro",
        "--target=x86_64-unknown-linux-gnu",
        "--target=aarch64-unknown-linux-gnu",
        "--prefix=none",
        "--format={p}|{l}|",
    ];
    let manifest = format!("--manifest-path={SOURCE}/Cargo.toml");
    let tree = run(
        &[
            &[env!("CARGO"), "tree", &manifest, "--package", program],
            options.as_slice(),
        ]
        .concat(),
        "",
    )?;
    let parse = |line: &str| {
        let mut words = line.split(['|', ' ']);
        Some(Crate {
            name: words.next()?.into(),
            version: words.next()?.strip_prefix('v')?.into(),
            licence: line.rsplit('|').nth(1)?.into(),
        })
    };
    tree.lines()
        .filter(|line| !line.is_empty())
        .map(|line| parse(line).with_context(|| format!("cargo tree printed {line:?}")))
        .collect()
}

/// By name and version.
fn checksums() -> Result<BTreeMap<(String, String), String>> {
    let lock: toml::Table = std::fs::read_to_string(format!("{SOURCE}/Cargo.lock"))?.parse()?;
    let packages = lock
        .get("package")
        .and_then(toml::Value::as_array)
        .context("Cargo.lock lists no package")?;
    let entry = |package: &toml::Value| {
        let field = |name| Some(package.get(name)?.as_str()?.to_owned());
        Some(((field("name")?, field("version")?), field("checksum")?))
    };
    Ok(packages.iter().filter_map(entry).collect())
}
