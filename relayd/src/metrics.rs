//! The relay's metrics and health.

use cloudtaser_monitoring::{Labels, Monitored, Scrape, labels};

use crate::status::TenantStatus;
use crate::switchboard::Switchboard;

impl Monitored for Switchboard {
    const PREFIX: &str = "cloudtaser_relay";

    /// No Port can connect to a relay that a load balancer leaves out, so that is not waited for.
    fn is_ready(&self) -> bool {
        !self.is_draining()
    }

    fn measure(&self, scrape: &mut Scrape) {
        let faults = i64::try_from(self.file_faults.lock().len()).unwrap_or(i64::MAX);
        scrape.gauge(
            "bad_files",
            "Settings and tenant files that could not be applied",
            [(Labels::new(), faults)],
        );
        let tenants = self.status();
        let each = |value: fn(&TenantStatus) -> u64| {
            tenants
                .iter()
                .map(move |it| (labels([("tenant", &it.name)]), value(it)))
        };
        let mut gauge = |name, help, value| {
            scrape.gauge(
                name,
                help,
                each(value).map(|(labels, it)| (labels, it.cast_signed())),
            )
        };
        gauge("ports", "Connected Ports", |it| {
            it.ports.iter().filter(|port| port.connected).count() as u64
        });
        gauge("brokers", "Connected brokers", |it| {
            it.clusters
                .iter()
                .map(|cluster| cluster.from.len() as u64)
                .sum()
        });
        gauge("open_streams", "Streams that are spliced now", |it| {
            it.open_streams.into()
        });
        scrape.counter(
            "streams",
            "Streams that were spliced",
            each(|it| it.streams),
        );
        scrape.counter(
            "refused_streams",
            "Streams past the tenant's limits",
            each(|it| it.refused_streams),
        );
        scrape.counter(
            "bytes_to_ports",
            "Bytes that were carried",
            each(|it| it.bytes_to_ports),
        );
        scrape.counter(
            "bytes_to_clusters",
            "Bytes that were carried",
            each(|it| it.bytes_to_clusters),
        );
        scrape.counter(
            "refused_strangers",
            "Handshakes past a limit",
            [(Labels::new(), self.refused_strangers())],
        );
    }
}
