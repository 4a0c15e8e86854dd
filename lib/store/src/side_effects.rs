//! Finds the access that a grant would give without naming it, since those who share a role share all of it.

use cloudtaser_protocol::{includes, wildmatch};

use crate::grant::{Grant, GrantPlan};
use crate::inventory::RoleAccess;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SideEffect {
    /// A workload that joins the role gets a path that the role already has.
    PathForNewcomer { workload: String, path: String },
    /// A workload that joins the role gets a policy that another tool wrote.
    PolicyForNewcomer { workload: String, policy: String },
    /// A workload that is already in the role gets a new path.
    PathForMember { workload: String, path: String },
    /// A workload that is already in the role may run images that the role did not allow.
    ImagesForMember { workload: String },
    /// An image that the role did not allow gets a path that the role already has.
    PathForImages { path: String },
}

impl GrantPlan {
    pub fn side_effects(&self, grant: &Grant<'_>) -> Vec<SideEffect> {
        let Some(before) = &self.before else {
            return Vec::new();
        };
        let change = RoleChange {
            before,
            after: &self.after,
            named_workloads: grant.workloads(),
            named_paths: grant.paths.iter().map(|path| path.as_str()).collect(),
        };
        change.side_effects()
    }
}

/// A role before and after a grant, with what the grant names.
struct RoleChange<'a> {
    before: &'a RoleAccess,
    after: &'a RoleAccess,
    named_workloads: Vec<String>,
    named_paths: Vec<&'a str>,
}

impl RoleChange<'_> {
    fn side_effects(&self) -> Vec<SideEffect> {
        let mut effects = self.effects_on_newcomers();
        if self.admits_more_containers() {
            for path in self.old_paths_not_named() {
                effects.push(SideEffect::PathForImages { path });
            }
        }
        effects.extend(self.effects_on_other_members());
        effects
    }

    fn effects_on_newcomers(&self) -> Vec<SideEffect> {
        let mut effects = Vec::new();
        for workload in &self.named_workloads {
            if self.before.admits(workload) {
                continue;
            }
            for path in self.old_paths_not_named() {
                effects.push(SideEffect::PathForNewcomer {
                    workload: workload.clone(),
                    path,
                });
            }
            for policy in &self.before.other_policies {
                effects.push(SideEffect::PolicyForNewcomer {
                    workload: workload.clone(),
                    policy: policy.clone(),
                });
            }
        }
        effects
    }

    fn effects_on_other_members(&self) -> Vec<SideEffect> {
        let mut effects = Vec::new();
        for workload in &self.after.workloads {
            if self.names_workload(workload) {
                continue;
            }
            for path in self.new_paths() {
                effects.push(SideEffect::PathForMember {
                    workload: workload.clone(),
                    path,
                });
            }
            if self.admits_more_containers() {
                effects.push(SideEffect::ImagesForMember {
                    workload: workload.clone(),
                });
            }
        }
        effects
    }

    fn old_paths_not_named(&self) -> Vec<String> {
        let is_named = |path: &str| self.named_paths.iter().any(|named| includes(named, path));
        let old_paths = self.before.paths.iter();
        old_paths.filter(|path| !is_named(path)).cloned().collect()
    }

    fn new_paths(&self) -> Vec<String> {
        let is_old = |path: &str| self.before.paths.iter().any(|old| includes(old, path));
        let new_paths = self.named_paths.iter().filter(|path| !is_old(path));
        new_paths.map(ToString::to_string).collect()
    }

    fn names_workload(&self, workload: &str) -> bool {
        self.named_workloads
            .iter()
            .any(|pattern| wildmatch(pattern, workload))
    }

    fn admits_more_containers(&self) -> bool {
        !self.before.demands.admit_all_of(&self.after.demands)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::role::Demands;

    fn role(workloads: &[&str], image: &str) -> RoleAccess {
        RoleAccess {
            extras: Vec::new(),
            cluster: "prod".into(),
            role: "shared".into(),
            workloads: workloads.iter().map(ToString::to_string).collect(),
            paths: vec!["kv/old".into()],
            denied_paths: Vec::new(),
            other_policies: Vec::new(),
            token_period: 0,
            demands: Demands {
                require_enforced: false,
                images: vec![image.into()],
            },
        }
    }

    /// The role starts with the workload `shop/old`, the path `kv/old` and the image `old`.
    fn effects_of_granting(workload: &str, path: &str, image: &str) -> Vec<SideEffect> {
        let change = RoleChange {
            before: &role(&["shop/old"], "old"),
            after: &role(&["shop/old", workload], image),
            named_workloads: vec![workload.into()],
            named_paths: vec![path],
        };
        change.side_effects()
    }

    #[test]
    fn a_grant_that_names_all_that_it_opens_has_no_side_effect() {
        assert_eq!(effects_of_granting("shop/old", "kv/new", "old"), []);
        assert_eq!(effects_of_granting("shop/new", "kv/old", "old"), []);
        assert_eq!(effects_of_granting("shop/*", "kv/*", "new"), []);
    }

    #[test]
    fn a_newcomer_with_a_new_path_and_image_affects_both_sides() {
        let expected = [
            SideEffect::PathForNewcomer {
                workload: "shop/new".into(),
                path: "kv/old".into(),
            },
            SideEffect::PathForImages {
                path: "kv/old".into(),
            },
            SideEffect::PathForMember {
                workload: "shop/old".into(),
                path: "kv/new".into(),
            },
            SideEffect::ImagesForMember {
                workload: "shop/old".into(),
            },
        ];
        assert_eq!(effects_of_granting("shop/new", "kv/new", "new"), expected);
    }
}
