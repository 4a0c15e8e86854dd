//! Checks the Transit keys that a grant names, and makes those that are missing.

use anyhow::{Context, Result, ensure};
use cloudtaser_host::note;
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::transit::TransitKey;
use cloudtaser_protocol::{PathPattern, is_pattern};
use cloudtaser_store::{PathKind, StoreError};

use super::access::Session;

/// For a path in a Transit engine. It writes nothing.
pub async fn check(session: &Session, path: &PathPattern) -> Result<()> {
    let Some(key) = single_key(path) else {
        note!(
            "{path} is a pattern, so no key is made. Make each with: bao write MOUNT/keys/NAME derived=true"
        );
        return Ok(());
    };
    let stored = session.store.transit_key(&session.token, &key).await;
    let Some(settings) = stored
        .with_context(|| format!("{key} was not granted, since this token cannot read it"))?
    else {
        return Ok(());
    };
    // Any other kind is granted for reading its public key.
    ensure!(
        !settings.is_symmetric() || settings.can_wrap_data_keys(),
        "{key} was not granted: it lacks derived=true, so it would unwrap all that it has ever encrypted.\n  \
         That cannot be changed. Name a key that does not exist, and this command makes it."
    );
    if settings.exportable {
        note!("{key} is exportable, so a copy of it may exist outside the store.");
    }
    if settings.deletion_allowed {
        let config = shell_word(&format!("{key}/config"));
        note!(
            "{key} can be deleted, and all data under it would go with it. Run: bao write {config} deletion_allowed=false"
        );
    }
    Ok(())
}

pub async fn make_if_missing(session: &Session, path: &PathPattern) -> Result<()> {
    let Session { store, token, .. } = session;
    let Some(key) = single_key(path) else {
        return Ok(());
    };
    let mount = match store.mount_of(token, path.as_str()).await {
        Ok(mount) => mount,
        Err(StoreError::Denied) => return Ok(()),
        Err(error) => return Err(error.into()),
    };
    if matches!(mount.kind_of(path.as_str()), Ok(PathKind::TransitKey))
        && store.transit_key(token, &key).await?.is_none()
    {
        store
            .create_transit_key(token, &key)
            .await
            .with_context(|| format!("cannot make {key}"))?;
        note!(
            "Made the key {key}. Back the store up now: without it, no data under that key can be read."
        );
    }
    Ok(())
}

fn single_key(path: &PathPattern) -> Option<TransitKey> {
    if is_pattern(path.as_str()) {
        return None;
    }
    path.as_str().parse().ok()
}
