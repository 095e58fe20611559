"""`piebald chat`, on a terminal and from a pipe."""

import os
import pty
import select
import signal
import subprocess
import unittest

from harness import LLAMA, Server, command, user

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


class Terminal:
    def __init__(self, options):
        line = [str(word) for word in command("chat", LLAMA, options)]
        self.pid, self.screen = pty.fork()
        if self.pid == 0:
            os.execve(line[0], line, {**os.environ, "TERM": "xterm"})
        self.unread = b""

    def type(self, keys, until):
        """Gives what is shown up to `until`."""
        os.write(self.screen, keys.encode())
        while until.encode() not in self.unread:
            assert select.select([self.screen], [], [], 120)[0], self.unread
            self.unread += os.read(self.screen, 4096)
        shown, self.unread = self.unread.split(until.encode(), 1)
        return shown.decode()

    def ask(self, keys):
        """Types at the next prompt, and gives the answer."""
        self.type("", until="\x1b[?2004h")
        self.type(keys + "\r", until="\x1b[?2004l")
        return self.type("", until="\nread ")

    def status(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self.screen)
        return status


class Chat(unittest.TestCase):
    def test_lines_are_edited_and_recalled(self):
        terminal = Terminal("-n 8 --temp 0")
        first = terminal.ask("hello")
        for keys, is_same in [(f"helo{LEFT}l", True), (UP * 2, True), ("help", False)]:
            terminal.type("", until="\x1b[?2004h")
            terminal.type("/clear\r", until="\x1b[?2004l")
            self.assertEqual(terminal.ask(keys) == first, is_same, keys)
        terminal.type("", until="\x1b[?2004h")
        terminal.type(CTRL_D, until="\n")
        self.assertEqual(terminal.status(), 0)

    def test_ctrl_c_stops_the_answer_and_not_the_program(self):
        # This model's greedy answer goes round in a circle, and never ends.
        terminal = Terminal("-c 200000 --temp 0")
        for _ in range(2):
            terminal.type("", until="\x1b[?2004h")
            terminal.type("hello\r", until="\x1b[?2004l\r\n")
            select.select([terminal.screen], [], [], 120)
            terminal.type(CTRL_C, until="\nstopped")
        terminal.type("", until="\x1b[?2004h")
        terminal.type("never sent" + CTRL_C, until="\x1b[?2004h")
        os.kill(terminal.pid, signal.SIGTERM)
        self.assertEqual(terminal.status(), -signal.SIGTERM)

    def test_a_pipe_gets_the_servers_answers_to_the_whole_conversation(self):
        typed = "\ufeffone\r\n\n" + "." * 300 + "\ntwo\\\nthree"
        options = "-n 6 --temp 0 -c 256 --system-prompt Brief."
        finished = subprocess.run(
            command("chat", LLAMA, options), input=typed.encode(), capture_output=True, check=True
        )
        messages, expected = [{"role": "system", "content": "Brief."}], ""
        with Server(LLAMA) as server:
            for text in ["one", "two\nthree"]:
                messages += user(text)
                answer = server.chat(messages, max_tokens=6).choices[0].message.content
                messages.append({"role": "assistant", "content": answer})
                expected += answer + "\n"
        self.assertEqual(finished.stdout.decode(), expected)
        self.assertIn("maximum context length is 256", finished.stderr.decode())
