//! Distance, at the level of IP packets, so that TCP's handshake, slow start and losses cost what they really do.
//!
//! It needs no `netem`. A TUN device hands back each packet later, with its two addresses swapped. So whatever listens
//! at the near address is also at the far one, a round trip away, and no checksum changes.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cloudtaser_rig::shell::Shell;
use parking_lot::Mutex;
use tun_tap::{Iface, Mode};

use crate::report::Summary;
use crate::starts::milliseconds;

const MAX_PACKETS_AT_SEA: usize = 30_000;
const UDP: u8 = 17;

pub struct Ocean {
    pub near: Ipv4Addr,
    pub far: Ipv4Addr,
    weather: Arc<Mutex<Weather>>,
}

#[derive(Clone, Copy, Default)]
pub struct Weather {
    /// Of the packets in each direction, from 0 to 1.
    pub loss: f64,
    pub blocks_udp: bool,
}

impl Ocean {
    /// It lasts as long as the process. `number` tells it from the others.
    pub fn open(shell: &Shell, number: u8, round_trip: Duration) -> Result<Self> {
        let device = Iface::without_packet_info(&format!("ocean{number}"), Mode::Tun);
        let device = Arc::new(device.context("cannot open /dev/net/tun. Run it as root")?);
        let ([near, far], name) = (
            [1, 2].map(|host| Ipv4Addr::new(10, 77, number, host)),
            device.name(),
        );
        shell.run(&format!(
            "ip address add {near} peer {far} dev {name} && ip link set {name} txqueuelen {MAX_PACKETS_AT_SEA} up"
        ))?;

        let (weather, (depart, at_sea)) = (
            Arc::<Mutex<Weather>>::default(),
            mpsc::sync_channel(MAX_PACKETS_AT_SEA),
        );
        let (shore, sky) = (device.clone(), weather.clone());
        thread::spawn(move || {
            let mut buffer = [0; 2048];
            while let Some(packet) = shore
                .recv(&mut buffer)
                .ok()
                .and_then(|length| buffer.get(..length))
            {
                let weather = *sky.lock();
                _ = mirrored(packet, weather)
                    .map(|packet| depart.try_send((Instant::now() + round_trip / 2, packet)));
            }
        });
        thread::spawn(move || {
            for (due, packet) in at_sea {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                _ = device.send(&packet);
            }
        });
        Ok(Self { near, far, weather })
    }

    /// What a round trip really takes, in the median of some TCP handshakes. Each sleep here runs over a little.
    pub fn measure_round_trip(&self) -> Result<f64> {
        let listener = TcpListener::bind((self.near, 0))?;
        let (port, mut times) = (listener.local_addr()?.port(), Vec::new());
        for _ in 0..20 {
            let started = Instant::now();
            TcpStream::connect((self.far, port))?;
            times.push(milliseconds(started.elapsed()));
        }
        Ok(Summary::of(&times).median)
    }

    pub fn set(&self, weather: Weather) {
        *self.weather.lock() = weather;
    }
}

/// Nothing, for a packet that is lost or is no IPv4.
fn mirrored(packet: &[u8], weather: Weather) -> Option<Vec<u8>> {
    let is_lost = fastrand::f64() < weather.loss || weather.blocks_udp && *packet.get(9)? == UDP;
    let mut packet = (packet.first()? >> 4 == 4 && !is_lost).then(|| packet.to_vec())?;
    packet.get_mut(12..20)?.rotate_left(4);
    Some(packet)
}
