//! Decides which containers get which secrets, by laying a pod's wishes over its `CloudTaserConfig`, and
//! adding its stand-ins.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_kube_api::annotations::EXEC_MODE;
use cloudtaser_kube_api::annotations::{CONFIG, CONTAINERS, REPLACE_FOLDERS, SECRET_PATHS};
use cloudtaser_kube_api::config::ConfigSpec;
use cloudtaser_kube_api::pod::containers;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_protocol::Selection;
use cloudtaser_protocol::launch::{self, Rotation, SETTING_PREFIX};
use cloudtaser_template::KeyTemplates;
use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::config::ConfigChoice;
use super::folders::{self, Folder};
use super::lifecycle::Lifecycle;
use super::pod_plan::PodPlan;
use super::selection::select;
use super::stand_ins::{PodStandIns, Served};
use crate::admission::pod::layout::{has_served_stand_ins, is_wrapped};
use crate::admission::pod::references::References;
use crate::admission::wishes::{Subject, Wishes};
use crate::settings::Settings;

pub struct Plan {
    pub pod: PodPlan,
    /// The containers that get secrets, by name.
    pub containers: BTreeMap<String, ContainerPlan>,
    pub stand_ins: PodStandIns,
    /// Why a template's pods would be refused for the time being. A pod's plan never has this.
    pub unresolved: Option<String>,
}

pub struct ContainerPlan {
    pub selection: Selection,
    pub templates: KeyTemplates,
    pub served: Served,
    /// The value of [`launch::STAND_INS`], where the container has any.
    pub stand_ins_setting: Option<String>,
    pub lifecycle: Lifecycle,
    /// Empty for a container that is injected already.
    pub folders: Vec<Folder>,
}

impl Plan {
    pub(super) fn new(
        wishes: &Wishes,
        spec: &PodSpec,
        pod: PodPlan,
        choice: ConfigChoice,
        found: &[CloudTaserSecret],
        settings: &Settings,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut plan = Self {
            pod,
            containers: BTreeMap::new(),
            stand_ins: PodStandIns::default(),
            unresolved: None,
        };
        match PodStandIns::new(spec, found) {
            Ok(stand_ins) => plan.stand_ins = stand_ins,
            Err(mistake) => {
                plan.refuse_or_defer(wishes.subject, format!("{mistake:#}"), warnings)?;
                return Ok(plan);
            }
        }
        let empty_config = ConfigSpec::default();
        let config = match &choice {
            ConfigChoice::Found(config) => config,
            ConfigChoice::Missing(missing) if missing.blocks(wishes, settings) => {
                plan.refuse_or_defer(wishes.subject, missing.why.clone(), warnings)?;
                return Ok(plan);
            }
            ConfigChoice::Missing(_) => &empty_config,
        };
        plan.pod.fill_from_config(wishes, config, settings)?;

        let mut without_secrets = Vec::new();
        for container in containers(spec) {
            let name = &container.name;
            let planned =
                ContainerPlan::new(container, wishes, spec, config, &plan.stand_ins, warnings)
                    .with_context(|| format!("container {name}"));
            match planned {
                Ok(Some(planned)) => _ = plan.containers.insert(name.clone(), planned),
                Ok(None) if wishes.containers.contains_key(name) => {
                    without_secrets.push(name.as_str())
                }
                Ok(None) => {}
                // The same release may go on to apply a stand-in that mends this.
                Err(mistake) if plan.stand_ins.are_used_by(spec, container) => {
                    plan.refuse_or_defer(wishes.subject, format!("{mistake:#}"), warnings)?;
                    return Ok(plan);
                }
                Err(mistake) => return Err(mistake),
            }
        }

        let has_all_containers =
            wishes.subject != Subject::UnfinishedPod && !wishes.expects_added_containers;
        if has_all_containers {
            plan.check_replaced_folders(wishes)?;
        }
        if !without_secrets.is_empty() {
            plan.report_containers_without_secrets(&without_secrets, wishes, &choice, warnings)?;
        }
        plan.warn_about_unnamed_config(wishes, warnings);
        Ok(plan)
    }

    /// Refuses a pod. A template only gets a warning, because its config may be applied after it.
    fn refuse_or_defer(
        &mut self,
        subject: Subject,
        why: String,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        if subject != Subject::Template {
            bail!(why);
        }
        warnings.push(format!("{why}. Its pods are refused until then."));
        self.unresolved = Some(why);
        Ok(())
    }

    fn check_replaced_folders(&self, wishes: &Wishes) -> Result<()> {
        for folder in &wishes.replaced_folders {
            let mut files = self
                .containers
                .values()
                .flat_map(|planned| planned.selection.files());
            let has_a_file = files.any(|file| {
                let (its_folder, _name) = file.folder_and_name();
                its_folder == folder
            });
            ensure!(
                has_a_file,
                "{REPLACE_FOLDERS} names {folder:?}, which has no secret file. Correct it, or take it out"
            );
        }
        Ok(())
    }

    fn report_containers_without_secrets(
        &mut self,
        names: &[&str],
        wishes: &Wishes,
        choice: &ConfigChoice,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let names = names.join(", ");
        // If only some containers have paths, the others are meant to go without, unless the pod lists them.
        let is_intended = !self.containers.is_empty() && !wishes.lists_containers;
        if is_intended {
            if wishes.subject == Subject::Template {
                warnings.push(format!(
                    "no secret goes to {names}. List the others in {CONTAINERS} to confirm that."
                ));
            }
            return Ok(());
        }
        let about_config = match choice {
            ConfigChoice::Found(_) => "its CloudTaserConfig has none",
            ConfigChoice::Missing(missing) => &missing.why,
        };
        let why = format!(
            "no secret path is given for {names}: set the annotation {SECRET_PATHS}, or use a config; {about_config}"
        );
        self.refuse_or_defer(wishes.subject, why, warnings)
    }

    /// A pod that gives one container paths may not expect the others to get those of a config that it never named.
    fn warn_about_unnamed_config(&self, wishes: &Wishes, warnings: &mut Vec<String>) {
        if wishes.config.is_some() || wishes.lists_containers || wishes.pod_secrets.paths.is_some()
        {
            return;
        }
        let has_own_paths = |name: &str| {
            wishes
                .containers
                .get(name)
                .is_some_and(|wished| wished.own_secrets.paths.is_some())
        };
        let annotated = self
            .containers
            .iter()
            .filter(|(_, planned)| !planned.selection.paths().is_empty());
        let planned = annotated.map(|(name, _)| name.as_str());
        let (with_own_paths, from_config): (Vec<_>, Vec<_>) =
            planned.partition(|name| has_own_paths(name));
        if !with_own_paths.is_empty() && !from_config.is_empty() {
            let names = from_config.join(", ");
            warnings.push(format!(
                "the paths of the namespace's CloudTaserConfig go to {names}. Name it in {CONFIG} to confirm that, or choose with {CONTAINERS}."
            ));
        }
    }
}

impl ContainerPlan {
    /// Returns nothing for a container that gets no secret.
    fn new(
        container: &Container,
        wishes: &Wishes,
        spec: &PodSpec,
        config: &ConfigSpec,
        stand_ins: &PodStandIns,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let name = &container.name;
        let (wished, annotated) = match (
            wishes.containers.get(name),
            wishes.other_containers.get(name),
        ) {
            (Some(wished), _) => (wished, select(name, &wished.own_secrets, wishes, config)?),
            (None, Some(wished)) => (wished, None),
            (None, None) => return Ok(None),
        };
        let has_stand_ins =
            stand_ins.are_used_by(spec, container) || has_served_stand_ins(container);
        let has_annotated_secrets = annotated.is_some();
        if !has_annotated_secrets && !has_stand_ins {
            return Ok(None);
        }
        let selection = annotated.unwrap_or_default();
        let mut folders = Vec::new();
        if !is_wrapped(container) {
            check_variables(container, &selection)?;
            folders = folders::plan(spec, container, &selection, &wishes.replaced_folders)?;
        }

        let mut lifecycle = Lifecycle::new(wished, wishes.pod_rotation, spec, container)?;
        let settled_rotation = lifecycle.is_rotation_settled.then_some(lifecycle.rotation);
        let annotated_folders = Vec::from_iter(folders.iter().map(|folder| folder.path.as_str()));
        let served = stand_ins.serve(spec, container, settled_rotation, &annotated_folders)?;
        served
            .variables
            .argument_templates(container.command.iter().chain(&container.args).flatten())?;
        lifecycle.follow_stand_ins(&served.stand_ins, has_annotated_secrets)?;
        lifecycle.warn_about_ineffective_settings(
            container,
            &selection,
            &served.stand_ins,
            warnings,
        );

        let templates = KeyTemplates::of(&served.stand_ins)?;
        ensure!(
            !(lifecycle.exec_mode && templates.has_certificates()),
            "in exec mode no wrapper stays to renew its certificate. Remove {EXEC_MODE}"
        );
        let mut stand_ins_setting = None;
        if has_stand_ins {
            stand_ins_setting = Some(served.stand_ins.to_setting()?);
        }
        Ok(Some(Self {
            selection: templates.select(&served.stand_ins, selection)?,
            templates,
            served,
            stand_ins_setting,
            lifecycle,
            folders,
        }))
    }

    /// Whether a changed secret or an ending lease can ever restart the app.
    pub fn may_restart(&self) -> bool {
        if self.lifecycle.exec_mode {
            return false;
        }
        self.lifecycle.rotation == Rotation::Restart || self.may_have_lease()
    }

    /// Where a controller can replace the pod, the wrapper restarts the app itself only as the last resort for a lease.
    pub fn may_restart_in_place(&self, pod: &PodPlan) -> bool {
        self.may_restart() && (!pod.is_replaceable || self.may_have_lease())
    }

    fn may_have_lease(&self) -> bool {
        let of_fields = self
            .selection
            .wanted_fields()
            .iter()
            .map(|wanted| &wanted.path);
        let of_templates = self
            .templates
            .all()
            .iter()
            .flat_map(|key| key.template.needs().paths());
        let wanted_paths = Vec::from_iter(of_fields.chain(of_templates).cloned());
        launch::may_have_lease(self.selection.paths()) || launch::may_have_lease(&wanted_paths)
    }
}

/// Refuses a variable that poses as a setting of the wrapper, and a command that refers to a secret.
fn check_variables(container: &Container, selection: &Selection) -> Result<()> {
    for variable in container.env.iter().flatten() {
        ensure!(
            !variable.name.starts_with(SETTING_PREFIX),
            "{} is the wrapper's own setting. Remove it and use the annotations or, in a copy of an injected pod, keep the command",
            variable.name
        );
    }
    References::find(container, selection)?;
    Ok(())
}
