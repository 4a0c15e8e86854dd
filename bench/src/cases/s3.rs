//! The S3 proxy, beside MinIO directly and `rclone serve s3` over its `crypt`. One curl is the client of all three.

use std::net::TcpStream;

use anyhow::{Context, Result};
use cloudtaser_rig::free_address;
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::s3::{Backend, Minio, REGION, S3Proxy};
use cloudtaser_rig::shell::Shell;
use serde_json::json;

use super::megabytes;
use crate::cluster::Cluster;
use crate::report::{Figure, Summary};
use crate::site::{Distance, Site};

pub const TOOLS: &str = "minio s3-clients";
const PATHS: [&str; 2] = ["secret/data/s3", "transit/keys/bench"];
const LARGE_BYTES: u64 = 256 << 20;
const ROUNDS: usize = 7;
const SMALL_GETS: usize = 300;
const TRANSFERS_AT_ONCE: usize = 8;

struct Endpoint {
    client: Shell,
    /// Seconds for a GB.
    puts: Vec<f64>,
    gets: Vec<f64>,
    /// Milliseconds.
    small_gets: Vec<f64>,
}

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir_in(&cluster.folder)?;
    let site = Site::start(cluster, Distance::Loopback)?;
    let backend = Minio::start(&folder.path().join("minio"), &["direct", "ours", "theirs"])?;
    site.store
        .admin("POST", "sys/mounts/transit", json!({ "type": "transit" }))?;
    site.store.put(PATHS[0], backend.credentials())?;
    site.eu
        .grant(&format!("bench bench/s3 {}", PATHS.join(" ")))?;
    let proxy = S3Proxy::start(
        &S3Proxy::host(
            &folder.path().join("proxy"),
            &site.operator,
            "bench/s3",
            &backend,
            PATHS,
        )?,
        "",
    )?;
    let shell = Shell::new("client", &folder.path().join("client"))?;
    shell.run(&format!(
        "head -c {LARGE_BYTES} /dev/urandom > large && head -c 4096 large > small"
    ))?;
    let (_rclone, rclones_url) = start_rclone(&shell, &backend)?;

    let [(_, url), _, _, (_, access_key), (_, secret_key), _] = proxy.variables();
    let backends_keys = format!("{}:{}", backend.access_key, backend.secret_key);
    let mut ours = Endpoint::new(
        &shell,
        &format!("{url}/ours"),
        &format!("{access_key}:{secret_key}"),
    )?;
    let mut direct = Endpoint::new(&shell, &format!("{}/direct", backend.url), &backends_keys)?;
    let mut theirs = Endpoint::new(&shell, &format!("{rclones_url}/bucket"), &backends_keys)?;
    let mut cpu = Vec::new();
    for _ in 0..ROUNDS {
        let before = proxy.daemon.cpu_time()?;
        ours.move_large()?;
        cpu.push((proxy.daemon.cpu_time()? - before).as_secs_f64() / (2.0 * gigabytes()));
        direct.move_large()?;
        theirs.move_large()?;
        [&mut ours, &mut direct, &mut theirs]
            .into_iter()
            .try_for_each(Endpoint::get_small)?;
    }
    let at_once = format!("--parallel --parallel-immediate --parallel-max {TRANSFERS_AT_ONCE}");
    ours.curl(&format!(
        "{at_once} -T large \"$URL/large[1-{TRANSFERS_AT_ONCE}]\""
    ))?;
    ours.curl(&format!(
        "{at_once} -o /dev/null \"$URL/large[1-{TRANSFERS_AT_ONCE}]\""
    ))?;

    let mut figures = Vec::new();
    for (what, [ours, direct, theirs]) in [
        ("Getting", [&ours.gets, &direct.gets, &theirs.gets]),
        ("Putting", [&ours.puts, &direct.puts, &theirs.puts]),
    ] {
        let figure = || Figure::new(format!("{what} a large object"), "s/GB", ours);
        figures.push(
            figure()
                .beside("MinIO directly", direct)
                .at_most_times(1.0 / 0.8),
        );
        figures.push(figure().beside("rclone", theirs).at_most_times(1.0));
    }
    let small = || Figure::new("Getting 4 KB", "ms", &ours.small_gets);
    figures.push(
        small()
            .beside("MinIO directly", &direct.small_gets)
            .at_most(Summary::of(&direct.small_gets).median + 1.0),
    );
    figures.push(small().beside("rclone", &theirs.small_gets));
    figures.push(Figure::new("The proxy's CPU time", "s/GB", &cpu).at_most(0.6));
    figures.push(
        Figure::new(
            "Its peak memory, with eight transfers",
            "MB",
            &[megabytes(proxy.daemon.pid()?, "VmHWM")?],
        )
        .at_most(32.0),
    );
    Ok(figures)
}

fn start_rclone(shell: &Shell, backend: &Backend) -> Result<(Daemon, String)> {
    let Backend {
        url,
        access_key,
        secret_key,
        ..
    } = backend;
    let password = shell.run("rclone obscure password")?;
    let settings = format!(
        "[minio]\ntype = s3\nprovider = Minio\nendpoint = {url}\naccess_key_id = {access_key}\nsecret_access_key = {secret_key}\n\
         [crypt]\ntype = crypt\nremote = minio:theirs\npassword = {password}"
    );
    std::fs::write(shell.folder.join("rclone.conf"), settings)?;
    // The folder is a bucket to its clients, and only exists with a file in it.
    shell.run("rclone --config rclone.conf touch crypt:bucket/first")?;
    let address = free_address();
    let daemon = shell.daemon_line("rclone", &format!("rclone --config rclone.conf serve s3 crypt: --addr {address} --auth-key {access_key},{secret_key}"))?;
    daemon.wait_until("rclone", || Ok(TcpStream::connect(address)?))?;
    Ok((daemon, format!("http://{address}")))
}

impl Endpoint {
    fn new(shell: &Shell, bucket_url: &str, keys: &str) -> Result<Self> {
        let endpoint = Self {
            client: shell.with("URL", bucket_url).with("KEYS", keys),
            puts: Vec::new(),
            gets: Vec::new(),
            small_gets: Vec::new(),
        };
        endpoint.curl("-T small $URL/small")?;
        Ok(endpoint)
    }

    fn move_large(&mut self) -> Result<()> {
        let per_gigabyte = |seconds: f64| seconds / gigabytes();
        self.puts.extend(
            self.curl("-T large $URL/large")?
                .into_iter()
                .map(per_gigabyte),
        );
        self.gets.extend(
            self.curl("-o /dev/null $URL/large")?
                .into_iter()
                .map(per_gigabyte),
        );
        Ok(())
    }

    fn get_small(&mut self) -> Result<()> {
        let seconds = self.curl(&"-o /dev/null $URL/small ".repeat(SMALL_GETS))?;
        self.small_gets
            .extend(seconds.iter().map(|seconds| seconds * 1000.0));
        Ok(())
    }

    /// Returns the seconds of each transfer.
    fn curl(&self, words: &str) -> Result<Vec<f64>> {
        let signing = format!(
            "--aws-sigv4 aws:amz:{REGION}:s3 --user $KEYS -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'"
        );
        let printed = self.client.run(&format!(
            "curl --no-progress-meter --fail --fail-early {signing} -w '%{{time_total}}\\n' {words}"
        ))?;
        printed
            .lines()
            .map(|line| line.parse().context("curl printed no time"))
            .collect()
    }
}

fn gigabytes() -> f64 {
    LARGE_BYTES as f64 / 1e9
}
