//! One start at a time, with the EU an ocean away.

use anyhow::{Result, ensure};
use cloudtaser_rig::eventually;

use crate::cluster::Cluster;
use crate::ocean::Weather;
use crate::report::Figure;
use crate::site::{Distance, Site};
use crate::starts::{App, Started, interleaved};

const STARTS: usize = 20;
/// Most starts lose no packet.
const STARTS_WITH_LOSS: usize = 60;
const LOSS: f64 = 0.01;

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let (site, mut figures) = (Site::start(cluster, Distance::Ocean)?, Vec::new());
    let (our_trip, their_trip) = (
        2.0 * cluster.to_relay.measure_round_trip()?,
        cluster.to_store.measure_round_trip()?,
    );
    let round_trips = |command, trip| Ok(Started::by(command)?.milliseconds() / trip);
    for (carrier, blocks_udp) in [("udp", false), ("tcp", true)] {
        cluster.to_relay.set(Weather {
            blocks_udp,
            loss: 0.0,
        });
        relink(&site, carrier)?;
        for (paths, loss, starts) in [
            (1, 0.0, STARTS),
            (20, 0.0, STARTS),
            (1, LOSS, STARTS_WITH_LOSS),
        ] {
            // Each packet of ours crosses twice.
            cluster.to_relay.set(Weather {
                blocks_udp,
                loss: loss / 2.0,
            });
            cluster.to_store.set(Weather { blocks_udp, loss });
            let secret_paths = site.write_secrets(paths, 32)?;
            let start = || {
                let mut command = site.wrapper(&cluster.pod()?, App::Brief)?;
                command.env("CLOUDTASER_WRAPPER_SECRET_PATHS", &secret_paths);
                round_trips(command, our_trip)
            };
            let direct =
                || round_trips(site.direct_client(&cluster.pod()?, App::Brief)?, their_trip);
            let (ours, theirs) = interleaved(starts, start, direct)?;
            let what = format!(
                "Launch to app over {carrier}, paths: {paths}, loss: {}%",
                loss * 100.0
            );
            let figure = Figure::new(what, "round trips", &ours)
                .beside("a direct client with one path", &theirs);
            figures.push(if loss == 0.0 {
                figure.at_most(2.3)
            } else {
                figure
            });
        }
    }
    figures.push(
        Figure::new("One round trip", "ms", &[our_trip]).beside("a direct client's", &[their_trip]),
    );
    Ok(figures)
}

/// Restarts Port and broker, and waits until the relay has both on this carrier.
fn relink(site: &Site<'_>, carrier: &str) -> Result<()> {
    site.port.restart().and(site.operator.daemon.restart())?;
    eventually("both links", || {
        let log = site.relay.daemon.log();
        for peer in ["a Port connected", "a broker connected"] {
            let last = log
                .lines()
                .rfind(|line| line.contains(peer))
                .unwrap_or_default();
            ensure!(last.contains(&format!("carrier=\"{carrier}\"")), "{log}");
        }
        Ok(())
    })?;
    Started::by(site.wrapper(&site.cluster.pod()?, App::Brief)?).map(drop)
}
