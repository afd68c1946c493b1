//! The limits of the rdma cgroup. Past one, the kernel says only EAGAIN.

use std::path::{Path, PathBuf};

use super::{Check, Finding};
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

/// The limit on `device` that leaves the least room, if it has any.
pub(super) fn tightest(device: &str) -> Option<Finding> {
    let mut limits = Vec::new();
    for folder in folders(&read("/proc/self/cgroup")) {
        let (file, usage) = (folder.join("rdma.max"), read(folder.join("rdma.current")));
        let table = read(&file);
        for (resource, meaning) in [("hca_object", "objects"), ("hca_handle", "open contexts")] {
            let Some(most) = amount(&table, device, resource) else { continue };
            let used = amount(&usage, device, resource).unwrap_or(0);
            let text = format!("the rdma cgroup allows {most} {meaning} on {device} ({resource}), and has {used}");
            let raise = format!("echo '{device} {resource}=max' | sudo tee {}", file.display());
            let finding = match used < most {
                true => Finding::good(Check::Cgroup, text),
                false => Finding::fault(Check::Cgroup, text).mend(raise),
            };
            limits.push((most.saturating_sub(used), finding));
        }
    }
    limits.into_iter().min_by_key(|limit| limit.0).map(|limit| limit.1)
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
