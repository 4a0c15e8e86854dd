//! The command that a refusal suggests. A pod chooses the role that it names, and an administrator may paste this
//! unread, so it never joins that role. It gives the refused paths to this workload, and nothing else to anyone.

use cloudtaser_delivery::grant_command;
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::{RoleName, SecretPath, image};
use cloudtaser_store::LoginError;

use super::caller::Identity;

const NEEDS_ENFORCEMENT: &str = "The role demands enforcement, so run the pod where the node agent enforces. See: cloudtaser-cli target status";

/// `refused_login` is why the pod's role did not admit it, if it did not.
pub fn remedy(
    identity: &Identity,
    refused_login: Option<&LoginError>,
    paths: &[SecretPath],
) -> String {
    let Identity {
        cluster,
        workload,
        role,
        image,
        enforced,
    } = identity;
    let mut demands = String::new();
    match refused_login {
        None | Some(LoginError::NoRole) if *role == workload.default_role() => {
            return grant_command(&format!("{cluster} {workload}"), paths);
        }
        Some(LoginError::NotEnforced) => return NEEDS_ENFORCEMENT.into(),
        Some(LoginError::OtherImage)
            if image::is_grantable(image) && !image.contains('*') && !image.starts_with('-') =>
        {
            demands += &format!(" --image {}", shell_word(image));
        }
        Some(LoginError::OtherImage) => return "Use an image that the role allows.".into(),
        _ => {}
    }
    if *enforced {
        demands += " --require-enforced";
    }
    // The Ports use such a role beside the pod's own, so neither the pod nor its role has to change.
    let side_role = RoleName::shared_for(&format!("{workload}{demands}"));
    grant_command(
        &format!("{cluster} {workload} --role {side_role}{demands}"),
        paths,
    )
}
