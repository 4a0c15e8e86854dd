//! What kind of machine this is.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_protocol::machine::confidential_vm;

pub struct Node {
    pub kernel: String,
    /// The active ones, in order.
    pub lsms: Vec<String>,
    pub confidential_vm: &'static str,
}

impl Node {
    pub fn read(securityfs: &Path) -> Result<Self> {
        let file = securityfs.join("lsm");
        let lsms = fs::read_to_string(&file).with_context(|| {
            format!(
                "cannot read {}. On the node: mount -t securityfs securityfs /sys/kernel/security",
                file.display()
            )
        })?;
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            lsms: lsms.trim().split(',').map(String::from).collect(),
            confidential_vm: confidential_vm(&fs::read_to_string("/proc/cpuinfo")?, |path| {
                Path::new(path).exists()
            }),
        })
    }

    /// With the boot setting that mends it.
    pub fn without_bpf_lsm(&self) -> Option<String> {
        let others = self
            .lsms
            .iter()
            .filter(|name| *name != "capability")
            .map(String::as_str);
        let setting = Vec::from_iter(others.chain(["bpf"])).join(",");
        (!self.lsms.iter().any(|name| name == "bpf")).then(|| {
            format!("BPF LSM is not active on this node. Boot it with lsm={setting}, on a kernel with CONFIG_BPF_LSM")
        })
    }
}
