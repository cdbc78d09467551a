"""Count the round trips to PostgreSQL and Redis, inside their drivers.

Any hook higher up, such as an `execute_wrapper`, would switch the app's direct paths off.
"""

import os
import socket
from contextlib import contextmanager

import psycopg
import redis
from redis.connection import AbstractConnection


class RoundTrips:
    def __init__(self, after_each):
        """`after_each()` is called once the server has answered. If it is true, that is lost."""
        self.is_counting = False
        wait, read_response = psycopg.Connection.wait, AbstractConnection.read_response

        def wait_for_postgres(session, *arguments, **options):
            result = wait(session, *arguments, **options)
            if self.is_counting and after_each():
                with socket.socket(fileno=os.dup(session.fileno())) as link:
                    link.shutdown(socket.SHUT_RDWR)
                session.pgconn.finish()
                raise psycopg.OperationalError("the reply was lost")
            return result

        def read_from_redis(connection, *arguments, **options):
            result = read_response(connection, *arguments, **options)
            if self.is_counting and after_each():
                connection.disconnect()
                raise redis.ConnectionError("the reply was lost")
            return result

        psycopg.Connection.wait = wait_for_postgres
        AbstractConnection.read_response = read_from_redis

    @contextmanager
    def counting(self, is_counting=True):
        before, self.is_counting = self.is_counting, is_counting
        try:
            yield
        finally:
            self.is_counting = before
