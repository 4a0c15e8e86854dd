//! Takes a claim's disk from attached to mounted. The node only tells the Port what it reads, and the Port decides.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use cloudtaser_client::WaitLimit;
use cloudtaser_protocol::volume::KEY_BYTES;
use cloudtaser_protocol::wire::claim::Origin;
use cloudtaser_protocol::wire::disk_report::Content as Reported;
use cloudtaser_protocol::wire::volume_reply::Action;
use cloudtaser_protocol::wire::{Claim, DiskReport, VolumeRequest};
use cloudtaser_protocol::{Reason, Secret};

use crate::disk::Device;
use crate::header::Token;
use crate::luks::{self, Content, Header};
use crate::node::Node;
use crate::request::Mount;
use crate::{filesystem, holds, leftovers, mounts, release, upkeep};

/// The kubelet sets the claim's own volume up at the same time as ours.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const ATTACH_POLL: Duration = Duration::from_millis(200);
const ASK_TIMEOUT: Duration = Duration::from_secs(30);

struct Publishing<'a> {
    node: &'a Node,
    mount: &'a Mount,
    claim: &'a Claim,
    disk: Device,
}

struct PortAnswer {
    action: Action,
    token: Token,
    key: Secret,
}

pub fn run(node: &Node, mount: &Mount) -> Result<()> {
    // A kubelet that restarts asks again, and a running pod must not depend on the Port then.
    if mounts::is_mounted(&mount.target.path)? {
        return Ok(());
    }
    let claim = node
        .client
        .describe_claim(mount.volume.clone(), &ask_limit())
        .map_err(in_words)?;
    let pod_uid = &mount.target.pod_uid;
    let disk = wait_for_disk(node, pod_uid, &claim)?;
    let _turn = node.wait_for_turn(disk)?;
    if mounts::is_mounted(&mount.target.path)? {
        return Ok(());
    }

    let outcome = Publishing {
        node,
        mount,
        claim: &claim,
        disk,
    }
    .run();
    if outcome.is_err()
        && let Err(error) = release::close_if_unused(node, pod_uid, disk)
    {
        tracing::debug!(error = ?format!("{error:#}"), "cannot clean up after a failed mount yet");
    }
    outcome.with_context(|| format!("the claim {} does not open", claim.name))
}

fn wait_for_disk(node: &Node, pod_uid: &str, claim: &Claim) -> Result<Device> {
    let started = Instant::now();
    loop {
        if let Some(disk) = holds::disk_of(&node.kubelet_folder, pod_uid, &claim.persistent_volume)
            && holds::attachment_of(&node.kubelet_folder, pod_uid, disk)?.is_some()
        {
            return Ok(disk);
        }
        ensure!(
            started.elapsed() < ATTACH_TIMEOUT,
            "the kubelet has not attached the disk of the claim {} yet. See the pod's other Events",
            claim.name
        );
        sleep(ATTACH_POLL);
    }
}

impl Publishing<'_> {
    fn run(&self) -> Result<()> {
        let Self {
            node, mount, disk, ..
        } = *self;
        let attachment = holds::attachment_of(&node.kubelet_folder, &mount.target.pod_uid, disk)?
            .context("the kubelet has taken the disk back")?;
        leftovers::note(&node.kubelet_folder, &attachment)?;
        attachment.hold()?;
        // A mapping that no pod has mounted is from an attempt that was cut short.
        let shared_mapping = release::close_unless_mounted(disk)?;

        let mut content = luks::inspect(disk)?;
        let mut answer = self.ask(&content)?;
        if answer.action != Action::Open {
            ensure!(
                shared_mapping.is_none(),
                "its header cannot be written while another pod has it mounted. Stop that pod"
            );
            self.write_header(content, answer)?;
            // So the header is read back, and the EU notes that the volume may hold data before it does.
            content = luks::inspect(disk)?;
            answer = self.ask(&content)?;
        }
        let (Content::Header(header), Action::Open) = (content, answer.action) else {
            bail!("the disk does not show the header that was just written. Check the disk");
        };
        ensure!(
            header.token.volume == answer.token.volume && header.takes(&answer.key)?,
            "its header's key slot is damaged or altered, and nothing was written. On the EU side, see: cloudtaser-cli source volumes restore-header --help"
        );
        if self.claim.origin() != Origin::Opened {
            let opened = VolumeRequest {
                has_opened: true,
                ..mount.volume.clone()
            };
            node.client
                .describe_claim(opened, &ask_limit())
                .map_err(in_words)?;
        }
        if header.token != answer.token {
            self.take_rewrapped_key(&answer.token);
        }

        let mapping = match shared_mapping {
            Some(mapping) => mapping,
            None => header.open(disk, &answer.key)?,
        };
        mounts::mount(mapping, filesystem::kind_on(mapping)?, &mount.target.path)?;
        tracing::info!(claim = self.claim.name, volume = %header.token.volume, pod_uid = mount.target.pod_uid, "mounted a volume");
        // An app may have failed for want of the space that its claim has been given since.
        if let Err(error) = upkeep::grow(disk) {
            tracing::warn!(claim = self.claim.name, error = ?format!("{error:#}"), "cannot grow a volume yet");
        }
        Ok(())
    }

    /// A new volume's header goes onto the disk last, so one that has a header is complete.
    fn write_header(
        &self,
        content: Content,
        PortAnswer { action, token, key }: PortAnswer,
    ) -> Result<()> {
        let is_blank = matches!(content, Content::Blank);
        drop(content);
        let header = Header::new(token, &key)?;
        let id = &header.token.volume;
        let mapping = header.open(self.disk, &key)?;
        if action == Action::Format {
            ensure!(
                is_blank,
                "the Port would have a disk formatted that is not blank"
            );
            tracing::info!(claim = self.claim.name, volume = %id, "formatting a new volume");
            filesystem::make(mapping, self.claim.filesystem.parse()?, id)?;
        } else {
            let signature = filesystem::signature_in(&mapping.path()?)?;
            ensure!(
                signature.is_some_and(|signature| signature.uuid == id.as_str()),
                "its disk does not decrypt to the volume {id}, so no header was written. Check the disk, or restore a snapshot"
            );
            tracing::info!(claim = self.claim.name, volume = %id, "restoring a volume's header");
        }
        luks::close(self.disk)?;
        self.disk.write_header(&header.file)
    }

    /// The volume opens without this. The second question tells the EU which version of its key the disk now needs.
    fn take_rewrapped_key(&self, token: &Token) {
        let update = || {
            luks::write_token(&self.disk.path()?, token)?;
            self.ask(&luks::inspect(self.disk)?)
        };
        if let Err(error) = update() {
            tracing::warn!(claim = self.claim.name, error = ?format!("{error:#}"), "cannot put the rewrapped key into a header");
        }
    }

    fn ask(&self, content: &Content) -> Result<PortAnswer> {
        let mut report = DiskReport::default();
        match content {
            Content::Blank => report.set_content(Reported::Blank),
            Content::Other(_) => report.set_content(Reported::Other),
            Content::Header(Header { token, .. }) => {
                report.set_content(Reported::Header);
                report.volume_id = token.volume.to_string();
                report.wrapped_key.clone_from(&token.wrapped_key);
            }
        }
        let reply = match (
            self.node
                .client
                .unlock(self.mount.volume.clone(), report, ask_limit()),
            content,
        ) {
            (Ok(reply), _) => reply,
            (Err(error), Content::Other(what)) if error.reason() == Reason::VolumeUnreadable => {
                return Err(in_words(error).context(format!("it has {what}")));
            }
            (Err(error), _) => return Err(in_words(error)),
        };
        Ok(PortAnswer {
            action: Action::try_from(reply.action)
                .context("the Port's answer is of a later release")?,
            token: Token {
                volume: reply.volume_id.parse()?,
                key: self.claim.key_path.clone(),
                wrapped_key: reply.wrapped_key,
            },
            key: reply
                .volume_key
                .filter(|key| key.expose().len() == KEY_BYTES)
                .context("the Port's answer has no key")?,
        })
    }
}

fn ask_limit() -> WaitLimit {
    WaitLimit {
        deadline: Some(Instant::now() + ASK_TIMEOUT),
        canceller: None,
    }
}

fn in_words(error: cloudtaser_client::Error) -> Error {
    match error {
        cloudtaser_client::Error::Refused { refusal, .. } => anyhow!(refusal.one_line()),
        error => anyhow!("{error}. See: cloudtaser-cli target validate"),
    }
}
