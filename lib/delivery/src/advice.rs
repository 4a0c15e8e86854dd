//! Words the next step of each refusal that this crate makes. No other module here names a command or a setting to
//! change.

use std::fmt;

use cloudtaser_protocol::SecretPath;
use cloudtaser_protocol::text::shell_word;

pub const CHECK_STORE: &str = "On the EU host: bao status";
pub const BOOTSTRAP: &str = "On the EU host: cloudtaser-cli source bootstrap";

pub(crate) enum Advice<'a> {
    // About a path.
    UseCorrectedPath,
    UseKvPath,
    NameEachSecret,
    WriteSecret,
    RestoreSecret,
    SplitSecret,
    ReadByHand {
        path: &'a SecretPath,
    },
    /// `target` is the command's words up to the paths.
    Grant {
        target: &'a str,
        paths: &'a [SecretPath],
    },

    // About a field.
    CorrectEnvMapOrAddField,
    CorrectFilesOrAddField,
    CorrectStandInOrAddField,
    RenameField,
    ChooseFewerFields,
    NamePathInEnvMap {
        path: &'a SecretPath,
        field: &'a str,
        name: &'a str,
    },

    // About a lease.
    TurnExecModeOff,
    GrantToOwnAccount,
    MountInLoginNamespace,

    // About a certificate.
    AskForCertificate,
    UsePkiRole,
    CompareWithRole,
    TurnLeasesOff,

    // About the store.
    Unseal,
    CheckStore,
    CheckStandbys,
    ReadStoreLog,

    // About a Port's way to the store.
    Bootstrap,
    BootstrapWithNewCa,
    CorrectPortSettings,
    CheckPortAddress,
    RaiseQuotaForPort,

    // About a pod's way to the store in direct mode.
    InstallWithCa,
    CheckClusterNetwork,
    CheckChartValues,
    RaiseQuota,
}

/// Words the command that grants these paths and no others. `target` is the command's words up to the paths.
pub fn grant_command(target: &str, paths: &[SecretPath]) -> String {
    Advice::Grant { target, paths }.to_string()
}

impl fmt::Display for Advice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UseCorrectedPath => f.write_str("Use that path."),
            Self::UseKvPath => f.write_str("Use a path in a KV mount."),
            Self::NameEachSecret => f.write_str("A path has no wildcards. Name each secret by its whole path."),
            Self::WriteSecret => f.write_str("Correct the path, or write the secret with `bao kv put -mount=MOUNT KEY FIELD=-`."),
            Self::RestoreSecret => f.write_str("Write a new one with `bao kv put` or, unless it was destroyed, bring it back with `bao kv undelete`."),
            Self::SplitSecret => f.write_str("Split the secret."),
            Self::ReadByHand { path } => write!(f, "On the EU host, see why with: bao read {}", shell_word(path.as_str())),
            Self::Grant { target, paths } => write_grant_command(f, target, paths),
            Self::CorrectEnvMapOrAddField => f.write_str("Correct the env-map, or add the field with `bao kv patch -mount=MOUNT KEY FIELD=-`."),
            Self::CorrectFilesOrAddField => f.write_str("Correct the files, or add the field with `bao kv patch -mount=MOUNT KEY FIELD=-`."),
            Self::CorrectStandInOrAddField => f.write_str("Name the key's field in the CloudTaserSecret's spec.keys, or add the field with `bao kv patch -mount=MOUNT KEY FIELD=-`."),
            Self::RenameField => f.write_str("Rename it, or choose the other fields with an env-map."),
            Self::ChooseFewerFields => f.write_str("Choose fewer fields with the env-map."),
            Self::NamePathInEnvMap { path, field, name } => write!(f, "Say which one in the env-map: {path}#{field}={name}"),
            Self::TurnExecModeOff => f.write_str("Turn exec mode off, or use a KV secret."),
            Self::GrantToOwnAccount => f.write_str("Grant them all to its own service account."),
            Self::MountInLoginNamespace => f.write_str("Mount that engine in the namespace of the login."),
            Self::AskForCertificate => f.write_str("Ask for one with spec.certificate of a CloudTaserSecret, or with pkiCert in a template."),
            Self::UsePkiRole => f.write_str("Use a path like pki/sign/ROLE."),
            Self::CompareWithRole => f.write_str("Ask for what the role allows. On the EU host, see that with: bao read MOUNT/roles/ROLE"),
            Self::TurnLeasesOff => f.write_str("On the EU host: bao patch MOUNT/roles/ROLE generate_lease=false"),
            Self::Unseal => f.write_str("On the EU host: bao operator unseal"),
            Self::CheckStore => f.write_str(CHECK_STORE),
            Self::CheckStandbys => f.write_str("If this lasts, check the store's standby nodes."),
            Self::ReadStoreLog => f.write_str("On the EU host, read the store's log. For a dynamic secret, check its database."),
            Self::Bootstrap => f.write_str(BOOTSTRAP),
            Self::BootstrapWithNewCa => f.write_str("If the store has a new CA, on the EU host: cloudtaser-cli source bootstrap --secretstore-ca-cert FILE"),
            Self::CorrectPortSettings => f.write_str("On the EU host, correct [store] in the Port's settings."),
            Self::CheckPortAddress => f.write_str("Check that the Port's store address is the store's, and read the store's log."),
            Self::RaiseQuotaForPort => f.write_str("If this lasts, raise the store's quota for the Port's address."),
            Self::InstallWithCa => f.write_str("Run: cloudtaser-cli target install --mode direct --secretstore-ca-cert FILE"),
            Self::CheckClusterNetwork => f.write_str("Check that DNS and the network policies let pods reach it, and run: bao status"),
            Self::CheckChartValues => f.write_str("Check the chart's operator.secretstore.address and operator.vault.authPath."),
            Self::RaiseQuota => f.write_str("If this lasts, raise the store's quota."),
        }
    }
}

fn write_grant_command(
    f: &mut fmt::Formatter<'_>,
    target: &str,
    paths: &[SecretPath],
) -> fmt::Result {
    // An administrator may paste the command unread, so there is none for a path that a grant would widen.
    for path in paths {
        if let Err(error) = path.as_exact_grant() {
            return write!(f, "{error}.");
        }
    }
    write!(
        f,
        "Check the spelling first. On the EU host: cloudtaser-cli source grant {target}"
    )?;
    // A path must not be able to pose as an option.
    if paths.iter().any(|path| path.as_str().starts_with('-')) {
        f.write_str(" --")?;
    }
    for path in paths {
        write!(f, " {}", shell_word(path.as_str()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice_for(paths: [&str; 2]) -> String {
        grant_command("prod shop/web", &paths.map(|path| path.parse().unwrap()))
    }

    #[test]
    fn a_path_cannot_pose_as_an_option_or_a_second_command() {
        let plain = advice_for(["kv/a", "kv/b"]);
        assert!(plain.ends_with("grant prod shop/web kv/a kv/b"), "{plain}");
        let odd = advice_for(["kv/a;b", "-kv/c"]);
        assert!(odd.ends_with("shop/web -- 'kv/a;b' -kv/c"), "{odd}");
    }

    #[test]
    fn no_command_is_given_if_a_grant_would_take_a_path_as_a_pattern() {
        assert!(!advice_for(["kv/a", "kv/b*"]).contains("source grant"));
    }
}
