"""`stepwatch tune`: tries fixes on an unedited script. Parts of it run inside the job, so this file imports nothing."""
