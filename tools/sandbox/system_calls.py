"""The system calls that a sandboxed program may make. Any other fails, as will those of later kernels.

Each is ``name:x86-64:ARM``, with the numbers in the kernel's asm/unistd_64.h and asm-generic/unistd.h.
"""

_FILES = """
read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 pwrite64:18:68 preadv:295:69 pwritev:296:70
preadv2:327:286 pwritev2:328:287 lseek:8:62 close:3:57 creat:85: dup:32:23 dup2:33:
dup3:292:24 ftruncate:77:46 fsync:74:82 fdatasync:75:83 flock:73:32 fadvise64:221:223 readahead:187:213
sendfile:40:71 copy_file_range:326:285 stat:4: lstat:6: fstat:5:80 newfstatat:262:79 statx:332:291
statfs:137:43 fstatfs:138:44 access:21: faccessat:269:48 faccessat2:439:439 readlink:89: readlinkat:267:78
getdents:78: getdents64:217:61 getcwd:79:17 chdir:80:49 fchdir:81:50 umask:95:166 mkdir:83: mkdirat:258:34
rmdir:84: unlink:87: unlinkat:263:35 rename:82: renameat:264:38 renameat2:316:276 link:86: linkat:265:37
symlink:88: symlinkat:266:36 mknod:133: mknodat:259:33
"""
_MEMORY = """
brk:12:214 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233 msync:26:227 mincore:27:232
membarrier:324:283 get_mempolicy:239:236
"""
_WAITING = """
futex:202:98 poll:7: ppoll:271:73 select:23: pselect6:270:72 epoll_create:213: epoll_create1:291:20
epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 epoll_pwait2:441:441 eventfd:284: eventfd2:290:19
pipe:22: pipe2:293:59 nanosleep:35:101 clock_nanosleep:230:115 pause:34: sched_yield:24:124 wait4:61:260
waitid:247:95 restart_syscall:219:128
"""
_CLOCKS = """
time:201: times:100:153 gettimeofday:96:169 clock_gettime:228:113 clock_getres:229:114 alarm:37:
setitimer:38:103 getitimer:36:102 timer_create:222:107 timer_settime:223:110 timer_gettime:224:108
timer_getoverrun:225:109 timer_delete:226:111 timerfd_create:283:85 timerfd_settime:286:86
timerfd_gettime:287:87
"""
_ITSELF = """
execve:59:221 execveat:322:281 exit:60:93 exit_group:231:94 arch_prctl:158: set_tid_address:218:96
set_robust_list:273:99 rseq:334:293 rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139
rt_sigpending:127:136 rt_sigsuspend:130:133 rt_sigtimedwait:128:137 sigaltstack:131:132 signalfd:282:
signalfd4:289:74 getpid:39:172 getppid:110:173 gettid:186:178 getpgrp:111: getpgid:121:155 getsid:124:156
getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 getresuid:118:148 getresgid:120:150
getgroups:115:158 setuid:105:146 setgid:106:144 setreuid:113:145 setregid:114:143 setresuid:117:147
setresgid:119:149 capget:125:90 getpriority:140:141 getrlimit:97:163 setrlimit:160:164 getrusage:98:165
getcpu:309:168 sched_getaffinity:204:123 sched_getparam:143:121 sched_getscheduler:145:120
sched_get_priority_max:146:125 sched_get_priority_min:147:126 getrandom:318:278 sysinfo:99:179 uname:63:160
"""
_OPEN_SOCKETS = """
recvfrom:45:207 recvmsg:47:212 recvmmsg:299:243 getsockname:51:204 getpeername:52:205 getsockopt:55:209
setsockopt:54:208 shutdown:48:210
"""
_BY_RULE = """
open:2: openat:257:56 truncate:76:45 fcntl:72:25 ioctl:16:29 mmap:9:222 prctl:157:167 seccomp:317:277
prlimit64:302:261 setpriority:141:140 sched_setaffinity:203:122 clone:56:220 fork:57: vfork:58:
setsid:112:157 setpgid:109:154 kill:62:129 tkill:200:130 tgkill:234:131 rt_sigqueueinfo:129:138
rt_tgsigqueueinfo:297:240 socket:41:198 socketpair:53:199 connect:42:203 bind:49:200 listen:50:201
accept:43:202 accept4:288:242 sendto:44:206 sendmsg:46:211 sendmmsg:307:269 chmod:90: fchmod:91:52
fchmodat:268:53 utimensat:280:88 fallocate:285:47 getxattr:191:8 lgetxattr:192:9 fgetxattr:193:10
listxattr:194:11 llistxattr:195:12 flistxattr:196:13 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7
removexattr:197:14 lremovexattr:198:15 fremovexattr:199:16
"""


def numbers(column: int) -> tuple[list[int], dict[str, int]]:
    """For one of ``seccomp.MACHINES``: the calls that are always allowed, and those that have a rule."""

    def parse(text: str) -> dict[str, int]:
        rows = (entry.split(":") for entry in text.split())
        return {row[0]: int(row[column + 1]) for row in rows if row[column + 1]}

    free = parse(_FILES + _MEMORY + _WAITING + _CLOCKS + _ITSELF + _OPEN_SOCKETS)
    return list(free.values()), parse(_BY_RULE)
