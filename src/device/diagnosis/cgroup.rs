//! The limits of the rdma cgroup. Past one, the kernel says only EAGAIN.

use std::path::{Path, PathBuf};

use super::finding::{Check, Finding};
use crate::device::sysfs::read;

/// The folders of this process's cgroup and of those above it, in either version of the hierarchy.
fn folders(memberships: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for line in memberships.lines() {
        let (root, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", path),
            [_, controllers, path] if controllers.split(',').any(|name| name == "rdma") => {
                ("/sys/fs/cgroup/rdma", path)
            }
            _ => continue,
        };
        folders.extend(Path::new(path.trim_start_matches('/')).ancestors().map(|path| Path::new(root).join(path)));
    }
    folders
}

/// Reads lines such as `mlx5_0 hca_handle=2 hca_object=max`.
fn amount(table: &str, device: &str, resource: &str) -> Option<u64> {
    let fields = table.lines().find_map(|line| line.strip_prefix(device)?.strip_prefix(' '))?;
    fields.split(' ').find_map(|field| field.strip_prefix(resource)?.strip_prefix('='))?.parse().ok()
}

/// The limits on `device` that have been reached, or else all that it has, if it has any.
pub(super) fn limits(device: &str) -> Option<Finding> {
    let (mut reached, mut others, mut remedy) = (Vec::new(), Vec::new(), Vec::new());
    for folder in folders(&read("/proc/self/cgroup")) {
        let (file, usage) = (folder.join("rdma.max"), read(folder.join("rdma.current")));
        let table = read(&file);
        for (resource, meaning) in [("hca_handle", "open contexts"), ("hca_object", "objects")] {
            let Some(most) = amount(&table, device, resource) else { continue };
            let used = amount(&usage, device, resource).unwrap_or(0);
            let limit = format!("{most} {meaning}, with {used} in use");
            if used < most {
                others.push(limit);
            } else {
                reached.push(limit);
                remedy.push(format!("echo '{device} {resource}=max' | sudo tee {}", file.display()));
            }
        }
    }
    let text = |limits: &[String]| format!("the rdma cgroup limits {device} to {}", limits.join(", and to "));
    match (&reached[..], &others[..]) {
        ([], []) => None,
        ([], _) => Some(Finding::good(Check::Cgroup, text(&others))),
        _ => Some(Finding { remedy, ..Finding::fault(Check::Cgroup, text(&reached)) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_hierarchies_are_searched_up_to_their_roots() {
        let expected = ["rdma/pod", "rdma", "a/b:c", "a", ""].map(|path| Path::new("/sys/fs/cgroup").join(path));
        assert_eq!(folders("5:cpu,cpuacct:/other\n4:rdma:/pod\n0::/a/b:c"), expected);
    }

    #[test]
    fn a_limit_belongs_to_the_device_of_exactly_that_name() {
        let table = "mlx5_10 hca_handle=7 hca_object=8 \nmlx5_1 hca_handle=2 hca_object=max ";
        assert_eq!(["hca_handle", "hca_object"].map(|name| amount(table, "mlx5_1", name)), [Some(2), None]);
    }
}
