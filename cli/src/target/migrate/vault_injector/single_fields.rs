//! For a plan of version 1, which was reviewed as annotations: each of the injector's files is one field of the store.

use anyhow::{Result, bail};

use super::take_settings;
use crate::target::migrate::change::{Change, Origin, SecretFile};
use crate::target::migrate::namespace_objects::NamespaceObjects;
use crate::target::migrate::template::{as_planned, single_field};
use crate::target::workloads::Workload;

pub fn add_to_change(
    workload: &Workload,
    objects: &NamespaceObjects,
    change: &mut Change,
) -> Result<()> {
    let Some(settings) = take_settings(workload, change)? else {
        return Ok(());
    };
    for secret in settings.secrets() {
        let Some(rendered) = settings
            .of_secret("agent-inject-template", secret)
            .and_then(single_field)
        else {
            bail!(
                "the Vault injector renders {secret} from a template that is more than one field. Run `target discover` again"
            );
        };
        let store_path = as_planned(rendered.path, &objects.planned_paths);
        let file = format!("{}/{}", settings.folder(secret), settings.file(secret));
        for container in settings.served_containers(&workload.pod) {
            let origin = Origin {
                appends_newline: rendered.appends_newline,
                ..Origin::in_the_store(&store_path, &rendered.field)
            };
            let files = &mut change.container_mut(container).files;
            files.insert(
                file.clone(),
                SecretFile {
                    origin,
                    mode: settings.mode(secret)?,
                },
            );
        }
    }
    Ok(())
}
