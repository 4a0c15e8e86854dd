//! The memory volume in which wrappers write. Each container mounts only its own parts of it: one for the files'
//! contents and the probes' socket, and one over each folder that has files, for the links to them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use cloudtaser_protocol::{FileMapping, Selection};
use k8s_openapi::api::core::v1::Container;
use serde_json::{Value, json};

pub const NAME: &str = "cloudtaser-run";
pub const FOLDER: &str = "/cloudtaser-run";

pub fn volume() -> Value {
    json!({ "name": NAME, "emptyDir": { "medium": "Memory", "sizeLimit": "64Mi" } })
}

pub fn mounts(container: &Container, selection: &Selection) -> Vec<Value> {
    // A container's name has no dot.
    let mount = |folder: &str, part: String| json!({ "name": NAME, "mountPath": folder, "subPath": format!("{}.{part}", container.name) });
    let of_files = folders(selection)
        .into_iter()
        .zip(1..)
        .map(|(folder, number)| mount(folder, format!("{number}")));
    [mount(FOLDER, "run".into())]
        .into_iter()
        .chain(of_files)
        .collect()
}

pub fn check_folders(container: &Container, selection: &Selection) -> Result<()> {
    for folder in folders(selection) {
        FileMapping::check_folder(folder)?;
        if let Some(mount) = container
            .volume_mounts
            .iter()
            .flatten()
            .find(|it| it.mount_path.trim_end_matches('/') == folder)
        {
            bail!(
                "the volume {} is mounted at {folder}, where secret files go. Remove that mount, or use another folder",
                mount.name
            );
        }
    }
    Ok(())
}

fn folders(selection: &Selection) -> BTreeSet<&str> {
    selection
        .files()
        .iter()
        .map(|file| file.folder_and_name().0)
        .collect()
}
