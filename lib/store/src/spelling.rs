//! Tells from the store's mounts and listings whether a path leads anywhere, and suggests others. It reads no secret.

use cloudtaser_protocol::is_pattern;
use jiff::Timestamp;
use tracing::debug;
use vaultrs::api::{database, kv1, kv2, pki};

use crate::client::Store;
use crate::error::{ReadError, StoreError};
use crate::mount::{Mount, MountKind};
use crate::request::{Request, Token};

const MAX_SUGGESTIONS: usize = 3;
/// On a scale where equal names have 1.
const MIN_SIMILARITY: f64 = 0.5;

/// The engines whose paths can be listed.
#[derive(Clone, Copy)]
enum ListableEngine {
    Kv1,
    Kv2,
    Database,
    DatabaseStatic,
    PkiSign,
    PkiIssue,
}

impl Store {
    /// Returns `None` if the path exists, or if that cannot be told. Otherwise returns the paths that come near it, the
    /// nearest first.
    pub async fn near_paths_if_absent(
        &self,
        token: &Token,
        mount: &Mount,
        path: &str,
    ) -> Result<Option<Vec<String>>, StoreError> {
        let Some(engine) = ListableEngine::of(mount, path) else {
            return Ok(None);
        };
        let root = format!("{}{}", mount.path, engine.read_prefix());
        let Some(below_root) = path.strip_prefix(&root) else {
            return Ok(None);
        };

        let mut folder = String::new();
        let mut suggestions = None;
        let mut segments = below_root.split_inclusive('/');
        while let Some(segment) = segments.next() {
            if is_pattern(segment) {
                break;
            }
            let names = match self.list(engine.listing(token, mount, &folder)?).await {
                Ok(names) => names,
                Err(StoreError::Denied) => return Ok(None),
                Err(error) => return Err(error),
            };
            let similar = similar_names(segment, &names);
            let segment_exists = similar.first() == Some(&segment);
            if !segment_exists || suggestions.is_some() {
                let rest: String = segments.clone().collect();
                let path_with = |name| format!("{root}{folder}{name}{rest}");
                suggestions = Some(similar.iter().map(path_with).collect());
            }
            // After a segment that is absent, the search goes on under the nearest one.
            match similar.first() {
                Some(nearest) => folder.push_str(nearest),
                None => break,
            }
        }
        Ok(suggestions)
    }

    /// Whether a KV v2 secret's latest version is deleted or destroyed. It is false if that cannot be told.
    pub async fn is_deleted(
        &self,
        token: &Token,
        mount: &Mount,
        path: &str,
    ) -> Result<bool, StoreError> {
        let Some(name) = path.strip_prefix(&format!("{}data/", mount.path)) else {
            return Ok(false);
        };
        if mount.kind != MountKind::Kv2 || is_pattern(name) {
            return Ok(false);
        }
        let endpoint = kv2::requests::ReadSecretMetadataRequest {
            mount: mount.name(),
            path: name.into(),
        };
        let metadata = match self.read_typed(token, endpoint).await {
            Ok(metadata) => metadata,
            Err(StoreError::Denied | StoreError::NotFound) => return Ok(false),
            Err(error) => return Err(error),
        };
        let Some(latest) = metadata.versions.get(&metadata.current_version.to_string()) else {
            return Ok(false);
        };
        // The time is empty for a version that is not deleted. With `delete_version_after`, it is set in advance.
        let deletion_time = latest.deletion_time.parse::<Timestamp>();
        Ok(latest.destroyed || deletion_time.is_ok_and(|time| time <= self.now()))
    }

    /// Puts `data/` where it belongs in a path that was written for another tool, if a mount shows that. `guess` may
    /// have that segment in second place by mistake.
    pub async fn corrected_kv_path(
        &self,
        token: &Token,
        guess: &str,
    ) -> Result<Option<String>, StoreError> {
        let mut candidates = vec![guess.to_owned()];
        if let Some((first_segment, rest)) = guess.split_once('/')
            && let Some(after_data) = rest.strip_prefix("data/")
        {
            candidates.push(format!("{first_segment}/{after_data}"));
        }
        for path in candidates {
            match self.mount_of(token, &path).await {
                Ok(mount) => match mount.check(&path) {
                    Err(ReadError::NeedsData(with_data)) => return Ok(Some(with_data)),
                    _ => return Ok(Some(path)),
                },
                Err(StoreError::Denied) => {
                    debug!(?path, "the store shows no mount for this spelling")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}

impl ListableEngine {
    fn of(mount: &Mount, path: &str) -> Option<Self> {
        let candidates: &[Self] = match &mount.kind {
            MountKind::Kv1 => &[Self::Kv1],
            MountKind::Kv2 => &[Self::Kv2],
            MountKind::Other(engine) if engine == "database" => {
                &[Self::Database, Self::DatabaseStatic]
            }
            MountKind::Other(engine) if engine == "pki" => &[Self::PkiSign, Self::PkiIssue],
            _ => &[],
        };
        let within_mount = path.strip_prefix(&mount.path)?;
        candidates
            .iter()
            .copied()
            .find(|engine| within_mount.starts_with(engine.read_prefix()))
    }

    /// What stands between the mount and a secret's name in the path that a workload reads.
    fn read_prefix(self) -> &'static str {
        match self {
            Self::Kv1 => "",
            Self::Kv2 => "data/",
            Self::Database => "creds/",
            Self::DatabaseStatic => "static-creds/",
            Self::PkiSign => "sign/",
            Self::PkiIssue => "issue/",
        }
    }

    fn listing<'a>(
        self,
        token: &'a Token,
        mount: &Mount,
        folder: &str,
    ) -> Result<Request<'a>, StoreError> {
        let mount = mount.name();
        let path = folder.to_owned();
        match self {
            Self::Kv1 => Request::typed(token, kv1::requests::ListSecretRequest { mount, path }),
            Self::Kv2 => Request::typed(token, kv2::requests::ListSecretsRequest { mount, path }),
            // Roles are in no folders.
            Self::Database => Request::typed(token, database::requests::ListRolesRequest { mount }),
            Self::DatabaseStatic => {
                Request::typed(token, database::requests::ListStaticRolesRequest { mount })
            }
            Self::PkiSign | Self::PkiIssue => {
                Request::typed(token, pki::requests::ListRolesRequest { mount })
            }
        }
    }
}

/// The nearest comes first. A folder is only compared with folders, and a secret with secrets.
fn similar_names<'a>(typed: &str, names: &'a [String]) -> Vec<&'a str> {
    let mut rated = Vec::new();
    for name in names {
        if name.ends_with('/') != typed.ends_with('/') {
            continue;
        }
        let similarity = strsim::normalized_damerau_levenshtein(typed, name);
        if similarity >= MIN_SIMILARITY {
            rated.push((similarity, name.as_str()));
        }
    }
    rated.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    rated.truncate(MAX_SUGGESTIONS);
    rated.into_iter().map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggestions_are_near_names_of_the_same_kind_and_the_nearest_is_first() {
        let names = ["databank", "database", "database/", "mail"].map(String::from);
        assert_eq!(similar_names("databse", &names), ["database", "databank"]);
        assert_eq!(similar_names("databse/", &names), ["database/"]);
    }
}
